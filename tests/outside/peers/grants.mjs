// Completes the workload grant and token exchange with oauth4webapi, and ID-JAG with the TypeScript SDK.
// Arguments: the MCP URL, and the issuer whose key is in signing.pem. Prints what each token could call.
import { randomUUID, sign } from "node:crypto";
import { readFileSync } from "node:fs";
import * as sdk from "@modelcontextprotocol/client";
import * as oauth from "oauth4webapi";

const JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const [url, iss] = process.argv.slice(2);
const gate = new URL(new URL(url).origin);
const server = await oauth.processDiscoveryResponse(gate, await oauth.discoveryRequest(gate, { algorithm: "oauth2" }));

function vouch(typ, claims) {
  const iat = Math.floor(Date.now() / 1000);
  const parts = [{ alg: "RS256", typ }, { iss, aud: server.issuer, iat, exp: iat + 300, jti: randomUUID(), ...claims }];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${sign("sha256", Buffer.from(signed), readFileSync("signing.pem")).toString("base64url")}`;
}

const withNonce = (attempt) => attempt().catch((error) => (oauth.isDPoPNonceError(error) ? attempt() : Promise.reject(error)));
const client = { client_id: "job" };
const newKey = async () => oauth.DPoP(client, await oauth.generateKeyPair("ES256"));

const grant = (DPoP, type, parameters) =>
  withNonce(async () => {
    const response = await oauth.genericTokenEndpointRequest(server, client, oauth.None(), type, parameters, { DPoP });
    return oauth.processGenericTokenEndpointResponse(server, client, response);
  });

async function tools(DPoP, { access_token }) {
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/list" });
  const headers = new Headers({ "content-type": "application/json" });
  const answer = await withNonce(() => oauth.protectedResourceRequest(access_token, "POST", new URL(url), headers, body, { DPoP }));
  return (await answer.json()).result.tools.map((tool) => tool.name);
}

const [jobKey, subKey] = [await newKey(), await newKey()];
const job = await grant(jobKey, JWT_BEARER, { assertion: vouch("JWT", { sub: "repo:acme/triage" }), resource: url });
const delegated = await grant(jobKey, "urn:ietf:params:oauth:grant-type:token-exchange", {
  subject_token: job.access_token,
  subject_token_type: "urn:ietf:params:oauth:token-type:access_token",
  scope: "tool:Echo",
  actor_jkt: await subKey.calculateThumbprint(),
});

const metadata = { grant_types: [JWT_BEARER], token_endpoint_auth_method: "client_secret_basic" };
const app = await oauth.processDynamicClientRegistrationResponse(await oauth.dynamicClientRegistrationRequest(server, metadata));
const authProvider = new sdk.CrossAppAccessProvider({
  clientId: app.client_id,
  clientSecret: app.client_secret,
  expectedIssuer: server.issuer,
  assertion: ({ authorizationServerUrl, resourceUrl, scope }) =>
    vouch("oauth-id-jag+jwt", { sub: "alice", aud: authorizationServerUrl, resource: resourceUrl, scope, client_id: app.client_id }),
});
const employee = new sdk.Client({ name: "test", version: "1" });
await employee.connect(new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider }));
const called = await employee.callTool({ name: "Echo", arguments: {} });
await employee.close();

console.log(JSON.stringify({ job: await tools(jobKey, job), delegated: await tools(subKey, delegated), idJag: called.content[0].text }));
