// Goes from the gate's page through oidc-provider's in Chromium, and prints the text of the page where that ends.
// Arguments: the sign-in page, who signs in, and a file for a screenshot.
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

const [address, person, screenshot] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
const page = await browser.newPage({ ignoreHTTPSErrors: true, viewport: { width: 700, height: 720 } });
page.setDefaultTimeout(20_000);
await page.goto(address);
await page.screenshot({ path: screenshot, fullPage: true });
await page.getByRole("button", { name: "Sign in with corp" }).click();
await page.fill("[name=login]", person);
await page.fill("[name=password]", "any");
await page.getByRole("button", { name: "Sign-in" }).click();
await page.getByRole("button", { name: "Continue" }).click();
await page.waitForURL(/\/callback\?/);
console.log(await page.locator("body").innerText());
await browser.close();
