// Runs: finding them, starting one, and one run with its steps and log.

import { download, post, v1 } from "../api.js";
import { Button, Field, Filters, Form, List, New, labelsOf, numberOf, useRights, wordsOf } from "../controls.js";
import { html } from "../html.js";
import * as parts from "../parts.js";
import { address, go } from "../place.js";
import { ImageField } from "./images.js";

const { Card, Loaded, Log, badge, block, brief, code, commandLine, dim, facts, gauge, json, kindOf, labels, link, seconds, size, table, time } = parts;

const FILTERS = {
  search: { label: "Search", hint: "Part of a command, label or id" },
  label: { label: "Labels", hint: "Labels, as KEY=VALUE" },
  result: { label: "Result", choices: ["failed", "passed", "verified", "refuted", "inconclusive", "error"] },
  ending: { label: "Ending", choices: ["exited", "signaled", "timeout", "out_of_memory", "out_of_disk", "failed_to_start", "lost", "cancelled"] },
  kind: { label: "Kind", choices: ["command", "check", "session", "gate", "build"] },
  state: { label: "State", choices: ["queued", "running", "finished"] },
};
/** Each kind of job and its page, by the prefix of its id. */
const JOBS = { vrn: ["verification", "verifications"], gat: ["gate", "gates"], hbld: ["build", "builds"], hconf: ["conformance", "harnesses"], cnf: ["conformance"] };

const ending = (end) => (end.ending === "exited" ? `exit ${end.exit_code}` : end.ending);
const stepResult = (step) => badge(step.matched === false && step.exit_code === 0 ? "wrong_output" : ending(step));
export const result = (run) => badge(run.verdict?.result ?? (run.outcome ? ending(run.outcome) : run.state));
const passed = (step) => step.exit_code === 0 && step.matched !== false && (!step.interactor || passed(step.interactor));
const stepName = (step, index) => step.name ?? `Step ${index + 1}`;
const signal = (end) => end.signal && `It was killed by signal ${end.signal}.`;

function whyOfStep(step, index) {
  const how = step.exit_code !== 0 ? ending(step).replaceAll("_", " ") : step.matched === false ? "wrong output" : "its interactor failed";
  return `Step ${step.name ? `“${step.name}”` : index + 1} did not pass${step.detail ? `. ${step.detail}` : `: ${how}.`}`;
}

export function why({ verdict, outcome, steps, waiting_for }) {
  const failed = steps.findIndex((step) => !passed(step));
  return waiting_for?.detail || verdict?.reason || outcome?.detail || (failed >= 0 && whyOfStep(steps[failed], failed)) || (outcome && signal(outcome));
}

function partOf({ id, kind, job, step, sandbox }) {
  if (sandbox) return link("sandboxes", sandbox, "sandbox");
  if (!job) return kind === "session" && link("sessions", id, "session");
  const [noun, page] = JOBS[job.split("_")[0]] ?? ["job"];
  return html`<a href=${page ? address(page, job) : address("runs", null, { job })}>${noun}</a> ${step !== noun && dim(step)}`;
}

function NewRun() {
  const action = async ({ image, commands, stdin, memory_mb, timeout_seconds, labels }) => {
    const input = stdin ? { text: stdin } : undefined;
    const lines = commands.split(/\r?\n/).filter((line) => line.trim());
    const steps = lines.map((line) => ({ name: brief(line, 100), command: ["sh", "-c", line], stdin: input }));
    const work = steps.length === 1 ? { command: steps[0].command, stdin: input } : { steps };
    const limits = { memory_mb: numberOf(memory_mb), timeout_seconds: numberOf(timeout_seconds) };
    if (!steps.length) throw new Error("Write a command.");
    go(address("runs", (await post(v1`runs`, { kind: "command", image, ...work, limits, labels: labelsOf(labels) })).id));
  };
  return html`
    <${New} title="Run a command">
      <${Form} action=${action} submit="Run">
        <${Field} label="Commands" placeholder="For sh. Each line is a step." name="commands" as="textarea" rows="3" required />
        <${Field} label="Standard input" name="stdin" as="textarea" />
        <${ImageField} />
        <${Field} label="Memory in MB" name="memory_mb" type="number" min="1" placeholder="Rounded up to a shape" />
        <${Field} label="Time limit in seconds" name="timeout_seconds" type="number" min="1" placeholder="120" />
        <${Field} label="Labels for the run" name="labels" placeholder="KEY=VALUE" />
      <//>
    <//>`;
}

export function Runs({ query }) {
  const filters = { ...Object.fromEntries(Object.keys(FILTERS).map((name) => [name, query[name]])), label: wordsOf(query.label), job: query.job };
  const columns = {
    Run: (run) => link("runs", run.id),
    Work: (run) => [code(brief(commandLine(run.command), 100)) ?? kindOf(run), html`<br />`, dim(labels(run.labels))],
    "Part of": partOf,
    Result: (run) => html`${result(run)} ${run.sealed && badge("sealed")}`,
    Why: (run) => brief(why(run), 120),
    Time: (run) => run.outcome && html`<time>${seconds(run.outcome.usage.wall_ms)}</time>`,
    Created: (run) => time(run.created_at),
  };
  return html`
    ${useRights().write && html`<${NewRun} />`}
    <${Filters} fields=${FILTERS} />
    ${query.job && html`<p>Only the runs of ${code(query.job)}. <a href="#runs">Show all.</a></p>`}
    <${List} path=${v1`runs`} filters=${filters} columns=${columns} empty="No run matches." />`;
}

const usage = ({ outcome: { usage: used }, resources, timeout_seconds: timeout }) => html`
  <div class="columns">
    ${gauge("Peak memory", used.peak_memory_bytes, resources.memory_mb * 2 ** 20, size)}
    ${gauge("Average vCPU", used.cpu_ms / Math.max(1, used.wall_ms), resources.vcpu)}
    ${timeout && gauge("Time", used.wall_ms, timeout * 1000, seconds)}
  </div>`;

function streams(path, step, whose = "") {
  return ["stdout", "stderr"].map((name) => step[name].size_bytes > 0 && html`
    ${dim(whose + name)}${block(step[name].text)}
    ${step[name].truncated && step[name].kept && html`
      <${Button} action=${() => download(`${path}/${name}`, name)}>Download all ${size(step[name].size_bytes)}<//>`}`);
}

const steps = (run) => table(run.steps, {
  Step: stepName,
  Result: (step) => html`${stepResult(step)} ${step.interactor && ["interactor: ", stepResult(step.interactor)]} ${step.detail ?? signal(step)}`,
  Used: ({ ending, usage }) => ending !== "skipped" && html`<time>${seconds(usage.wall_ms)}, ${seconds(usage.cpu_ms)} CPU, ${size(usage.peak_memory_bytes)}</time>`,
  Output: (step, index) => {
    const path = v1`runs/${run.id}/steps/${index}`;
    return [...streams(path, step), step.interactor && streams(`${path}/interactor`, step.interactor, "interactor's ")];
  },
});

export function Run({ id }) {
  const { write } = useRights();
  const save = (file) => () => download(v1`runs/${id}/evidence/${file.path}`, file.path.split("/").at(-1));
  const evidence = {
    File: (file) => html`<${Button} action=${save(file)}>${file.path}<//>`,
    Size: (file) => size(file.size_bytes),
    Hash: (file) => code(file.content_hash),
  };
  const missing = { File: (file) => file.path, Why: (file) => file.detail };
  const draw = (run) => html`
    <${Card}>
      ${facts({
        Result: result(run),
        Score: run.verdict?.score,
        [run.waiting_for ? "Waits for" : "Reason"]: why(run),
        Sealed: run.sealed && "This stage read sealed inputs. All but its result and score is withheld until label release.",
        Kind: kindOf(run),
        "Part of": partOf(run),
        Image: code(run.image),
        Command: !run.steps.length && code(commandLine(run.command)),
        Labels: labels(run.labels),
        Shape: `${run.shape}: ${parts.resources(run.resources)}`,
        Attempts: run.attempts.map(({ ending, worker }) => `${ending?.replaceAll("_", " ") ?? "running"}${worker ? ` on ${worker}` : ""}`).join(", "),
        Log: run.outcome?.log_truncated && "Only its start was kept.",
        "Opened by": parts.openedBy(run),
        Created: time(run.created_at),
      })}
      ${write && run.state !== "finished" && html`
        <div class="controls"><${Button} action=${() => post(v1`runs/${id}/cancel`)}>Cancel<//></div>`}
    <//>
    ${run.outcome && usage(run)}
    ${run.steps.length > 0 && html`<${Card} title="Steps">${steps(run)}<//>`}
    ${run.verdict?.findings.length > 0 && html`<${Card} title="Findings">${json(run.verdict.findings)}<//>`}
    ${run.evidence.length > 0 && html`<${Card} title="Evidence">${table(run.evidence, evidence)}<//>`}
    ${run.missing_outputs.length > 0 && html`<${Card} title="Outputs that were not kept">${table(run.missing_outputs, missing)}<//>`}
    ${!run.sealed && run.kind !== "session" && !run.steps.length && html`<${Log} key="log" path=${v1`runs/${id}/events`} />`}`;
  return html`<${Loaded} path=${v1`runs/${id}`}>${draw}<//>`;
}
