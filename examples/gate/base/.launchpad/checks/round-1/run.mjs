import { entry, input, refuses, succeeds } from "./lib/entry.mjs";
import { check, harness } from "./lib/harness.mjs";

const { test, done } = harness();
const tally = entry("node", ["tally.mjs"], { timeoutMs: 5000 });

async function sums(numbers, expected) {
  const { out } = await succeeds(tally, [input(numbers)]);
  check(out === `${expected}\n`, `expected ${expected}, got ${JSON.stringify(out)}`);
}

await test("prints the sum of a list", () => sums([2, 3, -0.5], 4.5));

// A refusal alone would pass on the base, where every run fails.
await test("prints 0 for an empty list, and refuses a list that holds a word", async () => {
  await sums([], 0);
  await refuses(tally, [input([1, "two"])], "a list that holds a word");
});

done();
