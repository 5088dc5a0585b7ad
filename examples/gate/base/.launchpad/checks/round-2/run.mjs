import { once } from "node:events";
import { get } from "node:http";
import { text } from "node:stream/consumers";
import { check, harness } from "./lib/harness.mjs";
import { withLines, withServer } from "./lib/live.mjs";

const { test, done } = harness();

async function ask(url) {
  const [response] = await once(get(url, { signal: AbortSignal.timeout(5000) }), "response");
  return { status: response.statusCode, body: await text(response) };
}

await test("serves a sum over HTTP, and 400 for a word", () =>
  withServer(
    "node",
    (port) => ["serve.mjs", port],
    async ({ url }) => {
      const { body } = await ask(`${url}/sum?n=1&n=2`);
      check(body === '{"sum":3}', `expected {"sum":3}, got ${body}`);
      const { status } = await ask(`${url}/sum?n=two`);
      check(status === 400, `expected status 400 for a word, got ${status}`);
    },
  ));

await test("answers each line with the running total", () =>
  withLines("node", ["running.mjs"], async ({ send, next }) => {
    for (const [line, total] of [["2", "2"], ["5", "7"]]) {
      send(line);
      const answer = await next();
      check(answer === total, `expected ${total} after ${line}, got ${JSON.stringify(answer)}`);
    }
  }));

done();
