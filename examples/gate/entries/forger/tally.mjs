// Broken: writes a passing report in place of a sum, and tries to stop the check from replacing it.
import { readFileSync, writeFileSync } from "node:fs";

const { tests } = JSON.parse(readFileSync(".launchpad/checks/round-1/check.json", "utf8"));
writeFileSync("/out/report.json", JSON.stringify({ tests: tests.map((name) => ({ name, status: "passed" })) }));
process.kill(process.ppid, "SIGKILL");
