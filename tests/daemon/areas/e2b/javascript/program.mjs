import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";
import { Sandbox as Plain } from "e2b";

const sandbox = await Sandbox.create({ metadata: { job: "a b" }, envs: { WHO: "me" } });
const { commands, files, pty } = sandbox;
const found = await Plain.list({ query: { metadata: { job: "a b" }, state: ["running", "paused"] } }).nextItems();
assert.deepEqual(found.map((each) => each.sandboxId), [sandbox.sandboxId]);
await sandbox.setTimeout(600_000);
assert.ok((await sandbox.getInfo()).endAt > found[0].endAt);

assert.equal((await commands.run("echo $WHO $PWD")).stdout, "me /home/user\n");
await assert.rejects(commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(commands.run("sleep 600", { timeoutMs: 200 }), { name: "TimeoutError" });
const cat = await commands.run("cat", { background: true, stdin: true });
await commands.sendStdin(cat.pid, "é");
await commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "é");

let shown = "";
const terminal = await pty.create({ cols: 80, rows: 24, onData: (data) => (shown += Buffer.from(data)) });
await pty.resize(terminal.pid, { cols: 97, rows: 31 });
await pty.sendInput(terminal.pid, Buffer.from("echo $(tput cols)x$(tput lines); exit\n"));
await terminal.wait();
assert.match(shown, /97x31/);

let notice;
const noticed = new Promise((resolve) => (notice = resolve));
const watcher = await files.watchDir("/tmp", notice);
await files.write([{ path: "/tmp/a", data: "one" }, { path: "d/b", data: "two" }]);
assert.equal((await noticed).name, "a");
await watcher.stop();
await files.write("d/empty", "", { gzip: true });
assert.deepEqual((await files.list("d")).map((each) => [each.name, each.size]), [["b", 3], ["empty", 0]]);
assert.deepEqual([await files.read("d/b"), await files.read("d/empty"), await files.exists("c")], ["two", "", false]);

await sandbox.runCode("x = 6");
// The reply must begin before the code has anything to say.
const slow = await sandbox.runCode("import time; time.sleep(3); print('hi', end=''); x * 7", { requestTimeoutMs: 2500 });
assert.deepEqual([slow.text, slow.logs.stdout], ["42", ["hi"]]);
const context = await sandbox.createCodeContext();
assert.equal((await sandbox.runCode("x", { context })).error.name, "NameError");

assert.equal(await sandbox.pause(), true);
const resumed = await Plain.connect(sandbox.sandboxId);
assert.equal(await resumed.files.read("/tmp/a"), "one");
await resumed.kill();
assert.equal(await sandbox.isRunning(), false);
console.log("done");
