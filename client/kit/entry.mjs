// Runs the entry's code, always in a child process. README.md states the guarantees.
import { spawn } from "node:child_process";
import { chmodSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { check } from "./harness.mjs";

/** The entry's root: the folder that the gate starts a check in. */
export const ROOT = process.cwd();
export const TIMEOUT_MS = 10_000;
export const MAX_OUTPUT_BYTES = 1024 * 1024;
// How long output may stay open after the entry's exit. Only a process that left its group holds it.
const LINGER_MS = 250;
const QUOTED_CHARACTERS = 500;

const groups = new Set();
let folders;
let inputs = 0;

process.on("exit", () => {
  for (const stop of groups) stop();
  try {
    if (folders) rmSync(folders.base, { recursive: true, force: true });
  } catch {
    // What the entry made undeletable goes with the container.
  }
});

function folder(path, mode) {
  mkdirSync(path, { recursive: true });
  chmodSync(path, mode);
  return path;
}

/** The check's folders. The entry, as any user, can read `inputs` and write `home` and `scratch`. */
export function workspace() {
  if (!folders) {
    const base = folder(mkdtempSync(join(tmpdir(), "check-")), 0o755);
    folders = {
      base,
      inputs: folder(join(base, "inputs"), 0o755),
      home: folder(join(base, "home"), 0o777),
      scratch: folder(join(base, "scratch"), 0o777),
    };
  }
  return folders;
}

/** Writes text or bytes as they are, and anything else as JSON, to a new file. Returns its path. */
export function input(value, name = "input.json") {
  check(name === basename(name), `an input's name cannot be a path: ${name}`);
  const path = join(folder(join(workspace().inputs, String(++inputs)), 0o755), name);
  const raw = typeof value === "string" || value instanceof Uint8Array;
  writeFileSync(path, raw ? value : JSON.stringify(value, null, 2));
  chmodSync(path, 0o644);
  return path;
}

/** Starts a command in its own process group with a clean environment. `stop()` kills the group. */
export function launch(command, args, { env, cwd = ROOT, stdin } = {}) {
  const { home, scratch } = workspace();
  const PATH = process.env.PATH ?? "/usr/local/bin:/usr/bin:/bin";
  const child = spawn(command === "node" ? process.execPath : command, args, {
    cwd,
    env: { PATH, LANG: "C.UTF-8", TZ: "UTC", HOME: home, TMPDIR: scratch, ...env },
    detached: true,
    stdio: [stdin === undefined ? "ignore" : "pipe", "pipe", "pipe"],
  });
  // An entry may exit without reading its input.
  child.stdin?.on("error", () => {});
  function stop() {
    if (!groups.delete(stop) || child.pid === undefined) return;
    try {
      process.kill(-child.pid, "SIGKILL");
    } catch (error) {
      if (error.code !== "ESRCH" && error.code !== "EPERM") throw error;
    }
  }
  groups.add(stop);
  child.once("exit", stop);
  return { child, stop, cmd: [command, ...args].join(" ") };
}

function runToExit(command, args, options) {
  const { stdin, timeoutMs = TIMEOUT_MS, maxOutputBytes = MAX_OUTPUT_BYTES } = options;
  return new Promise((resolve, reject) => {
    const { child, stop, cmd } = launch(command, args, options);
    let timer = setTimeout(fail, timeoutMs, `took more than ${timeoutMs / 1000} s`);

    function release() {
      clearTimeout(timer);
      stop();
      child.stdout.destroy();
      child.stderr.destroy();
    }
    function fail(why) {
      reject(new Error(`${cmd} ${why}`));
      release();
    }
    function collect(name) {
      const chunks = [];
      let size = 0;
      child[name].on("data", (chunk) => {
        size += chunk.length;
        if (size > maxOutputBytes) fail(`wrote more than ${maxOutputBytes} bytes on ${name}`);
        else chunks.push(chunk);
      });
      return () => Buffer.concat(chunks).toString("utf8");
    }

    const [out, err] = [collect("stdout"), collect("stderr")];
    child.once("error", (error) => fail(`could not start: ${error.message}`));
    child.once("exit", () => {
      clearTimeout(timer);
      // Through setImmediate, so that output already in the pipes is read first on a stalled machine.
      timer = setTimeout(setImmediate, LINGER_MS, release);
    });
    child.once("close", (code, signal) => {
      clearTimeout(timer);
      resolve({ code, signal, out: out(), err: err(), cmd });
    });
    child.stdin?.end(stdin);
  });
}

/** Returns `run(args, options)`, which resolves to `{ code, signal, out, err, cmd }` at the entry's exit. */
export function entry(command, fixed = [], defaults = {}) {
  return (args = [], options = {}) =>
    runToExit(command, [...fixed, ...args], {
      ...defaults,
      ...options,
      env: { ...defaults.env, ...options.env },
    });
}

const quote = (text) => JSON.stringify(text.slice(0, QUOTED_CHARACTERS));

/** Runs the entry, requires exit status 0, and returns the run. */
export async function succeeds(run, args = [], what = undefined, options = {}) {
  const result = await run(args, options);
  const { code, signal, err, cmd } = result;
  check(code === 0, `${what ?? cmd}: expected exit status 0, got ${code ?? signal}; stderr: ${quote(err)}`);
  return result;
}

/** Runs the entry, and requires a non-zero exit status, a reason on stderr and nothing on stdout. */
export async function refuses(run, args = [], what = undefined, options = {}) {
  const result = await run(args, options);
  const { code, signal, out, err, cmd } = result;
  check(code, `${what ?? cmd}: expected a non-zero exit status, got ${code ?? signal}`);
  check(out === "", `${what ?? cmd}: expected nothing on stdout, got ${quote(out)}`);
  check(err.trim() !== "", `${what ?? cmd}: expected a reason on stderr, got none`);
  return result;
}
