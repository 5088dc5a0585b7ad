// Loaded into a check's Node processes through NODE_OPTIONS. The check is root; this makes whatever it
// starts the entry's user, who has no capability and so cannot reach the report or signal the check.
"use strict";

const ENTRY = { uid: 1000, gid: 1000 };

// Git refuses a repository that belongs to someone else, and those that the check makes are root's.
function gitTrust(count) {
  const index = Number.parseInt(count, 10) || 0;
  return {
    GIT_CONFIG_COUNT: String(index + 1),
    [`GIT_CONFIG_KEY_${index}`]: "safe.directory",
    [`GIT_CONFIG_VALUE_${index}`]: "*",
  };
}

function asEntry(options) {
  const env = options?.env ?? process.env;
  return { ...options, ...ENTRY, env: { ...env, ...gitTrust(env.GIT_CONFIG_COUNT) } };
}

if (process.getuid() === 0) {
  const processes = require("node:child_process");

  // spawn, exec, execFile, fork and cluster all end in this one method.
  const { prototype } = processes.ChildProcess;
  const { spawn } = prototype;
  prototype.spawn = function (options) {
    const counter = "GIT_CONFIG_COUNT=";
    const pairs = options.envPairs ?? [];
    const count = pairs.find((pair) => pair.startsWith(counter))?.slice(counter.length);
    const trust = Object.entries(gitTrust(count)).map((pair) => pair.join("="));
    const envPairs = [...pairs.filter((pair) => !pair.startsWith(counter)), ...trust];
    return spawn.call(this, { ...options, ...ENTRY, envPairs });
  };

  // The synchronous three share no public function.
  const { execSync } = processes;
  processes.execSync = (command, options) => execSync(command, asEntry(options));
  for (const name of ["spawnSync", "execFileSync"]) {
    const original = processes[name];
    processes[name] = (file, args, options) =>
      typeof args === "object" && args !== null && !Array.isArray(args)
        ? original(file, [], asEntry(args))
        : original(file, args ?? [], asEntry(options));
  }
  require("node:module").syncBuiltinESMExports();
}
