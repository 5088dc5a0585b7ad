// Records tests and keeps the report that the gate reads. README.md states the guarantees.
import { renameSync, writeFileSync } from "node:fs";

const UNFINISHED = "the checks ran to the end";
const EMPTY = "the checks ran at least one test";

/** Fails the current test with `message` unless `condition` holds. */
export function check(condition, message = "a check failed") {
  if (!condition) throw new Error(message);
}

function save(tests) {
  const path = process.env.LAUNCHPAD_GATE_OUT;
  if (!path) return;
  // Replaced whole, so that a check killed at its time limit leaves a report that still parses.
  writeFileSync(`${path}.part`, JSON.stringify({ tests }), { mode: 0o600 });
  renameSync(`${path}.part`, path);
}

/** Starts a report. Await each `test(name, body)`, then call `done()`, which exits. */
export function harness() {
  const tests = [];
  const unfinished = { name: UNFINISHED, status: "failed" };
  let running = 0;
  let green = false;
  let concluded = false;

  function record(name, failure) {
    tests.push({ name, status: failure === undefined ? "passed" : "failed" });
    if (failure === undefined) console.log(`ok    ${name}`);
    else console.error(`FAIL  ${name}\n${failure.replace(/^/gm, "      ")}`);
    save([...tests, unfinished]);
  }

  async function test(name, body) {
    name = String(name);
    let failure;
    running++;
    try {
      await body();
    } catch (error) {
      failure = String(error?.message ?? error);
    }
    running--;
    if (tests.some((earlier) => earlier.name === name)) failure = "two tests have this name; rename one";
    record(name, failure);
  }

  function done() {
    if (running > 0) {
      console.error("done() was called while a test was running: await every test()");
      process.exit(1);
    }
    if (tests.length === 0) record(EMPTY, "call test() before done()");
    save(tests);
    const passed = tests.filter(({ status }) => status === "passed").length;
    console.log(`${passed} of ${tests.length} tests passed`);
    concluded = true;
    green = passed === tests.length;
    process.exit();
  }

  process.on("exit", () => {
    if (!concluded) console.error(`FAIL  ${UNFINISHED}\n      the check ended before done()`);
    process.exitCode = green ? 0 : 1;
  });
  save([unfinished]);
  return { test, done };
}
