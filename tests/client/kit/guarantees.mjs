import assert from "node:assert/strict";
import { readFileSync, statSync } from "node:fs";
import { dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const kit = process.argv[2];
const { harness } = await import(`${kit}/harness.mjs`);
const { entry, input, refuses, succeeds, workspace } = await import(`${kit}/entry.mjs`);
const { withLines, withServer } = await import(`${kit}/live.mjs`);

const { test, done } = harness();
const sh = entry("sh", ["-c"]);

function alive(pid) {
  try {
    return !/\) Z/.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

async function dies(pid) {
  for (let tries = 0; alive(pid); tries++) {
    assert.ok(tries < 1000, `${pid} is still alive`);
    await sleep(10);
  }
}

await test("a run gives its status, both streams and its command", async () => {
  const script = "cat; echo e >&2; exit 3";
  const expected = { code: 3, signal: null, out: "é", err: "e\n", cmd: `sh -c ${script}` };
  assert.deepEqual(await sh([script], { stdin: "é" }), expected);
  assert.equal((await sh(["cat"])).out, "");
  assert.equal((await sh(["true"], { stdin: Buffer.alloc(1 << 20) })).code, 0);
});

await test("the environment is clean", async () => {
  const { out } = await entry("env", [], { env: { A: "1" } })([], { env: { B: "2" } });
  assert.deepEqual(out.match(/^\w+/gm).sort(), ["A", "B", "HOME", "LANG", "PATH", "TMPDIR", "TZ"]);
});

await test("going over a limit, or failing to start, throws", async () => {
  await assert.rejects(sh(["sleep 60"], { timeoutMs: 50 }), /took more than 0.05 s/);
  await assert.rejects(sh(["yes"]), /more than 1048576 bytes on stdout/);
  await assert.rejects(sh(["yes >&2"]), /on stderr/);
  await assert.rejects(entry("no-such-program")(), /could not start/);
});

await test("what an entry leaves in its group ends with it", async () => {
  await dies(Number((await sh(["sleep 60 & echo $!"])).out));
});

await test("a process that left the group cannot hold a run open", async () => {
  const script = "setsid sh -c 'echo $$; touch left; exec sleep 60' & until [ -e left ]; do sleep 0.01; done";
  const pid = Number((await sh([script])).out);
  assert.ok(pid > 1 && alive(pid));
  process.kill(pid);
});

await test("inputs are readable by anyone whatever the umask", () => {
  const mode = (path) => statSync(path).mode & 0o777;
  const [path, { base, inputs, home, scratch }] = [input({ a: 1 }, "a.json"), workspace()];
  const modes = [path, dirname(path), inputs, base, home, scratch].map(mode);
  assert.deepEqual(modes, [0o644, 0o755, 0o755, 0o755, 0o777, 0o777]);
  assert.equal(readFileSync(input("{ raw", "a.json"), "utf8"), "{ raw");
  assert.deepEqual(JSON.parse(readFileSync(path, "utf8")), { a: 1 });
});

await test("succeeds and refuses hold an entry to their rules", async () => {
  await refuses(sh, ["echo why >&2; exit 1"], "x");
  await assert.rejects(succeeds(sh, ["exit 1"], "x"), /x: expected exit status 0, got 1/);
  await assert.rejects(refuses(sh, ["echo why >&2"], "x"), /non-zero/);
  await assert.rejects(refuses(sh, ["echo why >&2; kill -9 $$"], "x"), /got SIGKILL/);
  await assert.rejects(refuses(sh, ["echo a; echo why >&2; exit 1"], "x"), /nothing on stdout/);
  await assert.rejects(refuses(sh, ["exit 1"], "x"), /a reason on stderr/);
});

await test("a server is reached and then killed", async () => {
  const program = "http.createServer((_, r) => r.end(String(process.pid))).listen(process.argv[1], '127.0.0.1')";
  await dies(await withServer("node", (port) => ["-e", program, port], async ({ url }) => (await fetch(url)).json()));
});

await test("a server that exits or never listens fails with its log", async () => {
  const serve = (script, options) => withServer("sh", () => ["-c", script], assert.fail, options);
  await assert.rejects(serve("echo broke; exit 4"), /it exited with 4\nbroke$/);
  await assert.rejects(serve("sleep 60", { timeoutMs: 50 }), /did not listen on .* within 0.05 s/);
});

await test("lines are answered one at a time, within limits", async () => {
  const talk = (script, timeoutMs) =>
    withLines("sh", ["-c", script], async ({ send, next }) => {
      send("hello");
      return next(timeoutMs);
    });
  assert.equal(await talk("cat"), "hello");
  await assert.rejects(talk("sort", 50), /did not print a line within/);
  await assert.rejects(talk("cat /dev/zero"), /went unread/);
});

done();
