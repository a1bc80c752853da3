// oidc-provider on HTTPS, with the gate as its one client. Anyone signs in, and "alice" is a reverser.
// Arguments: the port, and the gate's redirect URI. It reads leaf.pem and leaf.key, and writes its key to signing.pem.
import { generateKeyPairSync } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";
import Provider from "oidc-provider";

const [port, callback] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
writeFileSync("signing.pem", privateKey.export({ type: "pkcs8", format: "pem" }));

const provider = new Provider(`https://localhost:${port}`, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  clients: [{ client_id: "gate", client_secret: "a+secret/of:odd%signs", redirect_uris: [callback] }],
  claims: { openid: ["sub"], email: ["email", "email_verified"], groups: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_, id) => ({
    accountId: id,
    claims: () => ({ sub: id, email: `${id}@example.com`, email_verified: true, groups: id === "alice" ? ["reversers"] : [] }),
  }),
});
const tls = { cert: readFileSync("leaf.pem"), key: readFileSync("leaf.key") };
createServer(tls, provider.callback()).listen(port, "127.0.0.1", () => console.log("listening"));
