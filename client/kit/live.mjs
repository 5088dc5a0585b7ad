// Entries that do not exit by themselves: servers, and programs that answer line by line.
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { MAX_OUTPUT_BYTES, TIMEOUT_MS, launch } from "./entry.mjs";

const LOOPBACK = "127.0.0.1";
const POLL_MS = 20;
const LOG_CHARACTERS = 4000;

/** Runs `use` beside the entry, and kills the entry afterwards. A failure quotes what the entry logged. */
async function beside(command, args, options, logged, use) {
  const { child, stop, cmd } = launch(command, args, options);
  let log = "";
  let ended;
  for (const name of logged) {
    child[name].setEncoding("utf8").on("data", (text) => (log = (log + text).slice(-LOG_CHARACTERS)));
  }
  child.once("error", (error) => (ended ??= `could not start: ${error.message}`));
  child.once("close", (code, signal) => (ended ??= `exited with ${code ?? signal}`));

  /** Polls `attempt` until it gives a value. */
  async function until(attempt, what, timeoutMs = options.timeoutMs ?? TIMEOUT_MS) {
    const deadline = performance.now() + timeoutMs;
    for (let pause = 1; ; pause = Math.min(2 * pause, POLL_MS)) {
      const [over, late] = [ended, performance.now() > deadline];
      const value = await attempt();
      if (value !== undefined) return value;
      if (over) throw new Error(`${cmd} did not ${what}: it ${over}`);
      if (late) throw new Error(`${cmd} did not ${what} within ${timeoutMs / 1000} s`);
      await sleep(pause);
    }
  }

  try {
    return await use({ child, stop, until });
  } catch (error) {
    throw new Error(`${error?.message ?? error}\n${log}`.trimEnd(), { cause: error });
  } finally {
    stop();
    child.stdout.destroy();
    child.stderr.destroy();
  }
}

/** A loopback port that nothing listens on. */
export async function freePort() {
  const probe = createServer().listen(0, LOOPBACK);
  await once(probe, "listening");
  const { port } = probe.address();
  await once(probe.close(), "close");
  return port;
}

async function answers(port) {
  const socket = connect(port, LOOPBACK);
  try {
    await once(socket, "connect");
    return true;
  } catch {
    return undefined;
  } finally {
    socket.destroy();
  }
}

/** Starts `command` with `argsFor(port)`, waits until it listens, and runs `use({ port, url })`. */
export async function withServer(command, argsFor, use, options = {}) {
  const port = await freePort();
  return beside(command, argsFor(port).map(String), options, ["stdout", "stderr"], async ({ until }) => {
    await until(() => answers(port), `listen on ${LOOPBACK}:${port}`);
    return use({ port, url: `http://${LOOPBACK}:${port}` });
  });
}

/** Starts `command` and runs `use({ send, next })`: `send(line)` writes a line, `next(ms)` awaits one. */
export function withLines(command, args, use, options = {}) {
  const { maxOutputBytes = MAX_OUTPUT_BYTES } = options;
  return beside(command, args, { ...options, stdin: "" }, ["stderr"], ({ child, stop, until }) => {
    let unread = "";
    let flooded = false;
    child.stdout.setEncoding("utf8").on("data", (text) => {
      flooded ||= Buffer.byteLength(unread) + Buffer.byteLength(text) > maxOutputBytes;
      if (flooded) stop();
      else unread += text;
    });
    function takeLine() {
      if (flooded) throw new Error(`more than ${maxOutputBytes} bytes of stdout went unread`);
      const end = unread.indexOf("\n");
      if (end < 0) return undefined;
      const line = unread.slice(0, end);
      unread = unread.slice(end + 1);
      return line.replace(/\r$/, "");
    }
    return use({
      send: (line) => void child.stdin.write(`${line}\n`),
      next: (timeoutMs) => until(takeLine, "print a line", timeoutMs),
    });
  });
}
