// Runs: the list, and one run with its log.

import { download, post, v1 } from "./api.js";
import { badge, button, card, code, el, facts, fill, gauge, json, link, size, table, time } from "./dom.js";
import { listing, log, watch } from "./live.js";

const FILTERS = { kind: ["command", "check", "session", "gate", "build"], state: ["queued", "running", "finished"] };
const seconds = (ms) => `${+(ms / 1000).toFixed(3)} s`;
const word = (text) => (/^[\w./=:-]+$/.test(text) ? text : JSON.stringify(text));
const labels = (run) => Object.entries(run.labels).map(([key, value]) => `${key}=${word(value)}`).join(" ") || null;

function result({ verdict, outcome, state }) {
  return badge(verdict?.result ?? (outcome?.ending === "exited" ? `exit ${outcome.exit_code}` : (outcome?.ending ?? state)));
}

export function runs(signal) {
  const filters = {};
  const list = el("div");
  let shown;
  const show = () => {
    shown?.abort();
    shown = new AbortController();
    fill(list, listing(AbortSignal.any([signal, shown.signal]), null, v1`runs`, {
      Run: (run) => link("runs", run.id),
      Kind: (run) => run.kind,
      Result: (run) => [result(run), " ", run.sealed && badge("sealed")],
      Shape: (run) => run.shape,
      Labels: labels,
      Time: (run) => run.outcome && seconds(run.outcome.usage.wall_ms),
      Created: (run) => time(run.created_at),
    }, filters));
  };
  const choices = Object.entries(FILTERS).map(([name, values]) => {
    const change = ({ target }) => (target.value ? (filters[name] = target.value) : delete filters[name], show());
    const options = [el("option", { value: "" }, `Any ${name}`), values.map((value) => el("option", {}, value))];
    return el("select", { change, "aria-label": name }, options);
  });
  show();
  return [el("div", { class: "controls" }, choices), list];
}

function usage({ outcome: { usage: used }, resources, timeout_seconds: timeout }) {
  return el("div", { class: "columns" },
    gauge("Peak memory", used.peak_memory_bytes, resources.memory_mb * 2 ** 20, size),
    gauge("Average vCPU", used.cpu_ms / Math.max(1, used.wall_ms), resources.vcpu),
    timeout && gauge("Time", used.wall_ms, timeout * 1000, seconds));
}

export function run(signal, id) {
  const output = log(signal, v1`runs/${id}/events`);
  const evidence = (file) => () => download(v1`runs/${id}/evidence/${file.path}`, file.path.split("/").at(-1));
  const summary = watch(signal, v1`runs/${id}`, (found) => {
    const { verdict, outcome } = found;
    output.hidden = found.sealed || found.kind === "session";
    return [
      card(null, facts({
        Result: result(found),
        Score: verdict?.score,
        Reason: verdict?.reason ?? outcome?.detail,
        Sealed: found.sealed && "This stage read sealed inputs. All but its result and score is withheld until label release.",
        "Waits for": found.waiting_for?.detail,
        Kind: found.kind === "session" && !found.sandbox ? link("sessions", id, "session") : found.kind,
        Sandbox: code(found.sandbox),
        Image: code(found.image),
        Command: found.command && code(found.command.map(word).join(" ")),
        Job: code(found.job),
        Labels: labels(found),
        Shape: `${found.shape}: ${found.resources.vcpu} vCPU, ${found.resources.memory_mb} MB of memory, ${found.resources.disk_mb} MB of disk`,
        Attempts: found.attempts.map((attempt) => attempt.ending ?? "running").join(", ") || null,
        Log: outcome?.log_truncated && "Only its start was kept.",
        Created: time(found.created_at),
      }), found.state !== "finished" && el("div", { class: "controls" }, button("Cancel", () => post(v1`runs/${id}/cancel`)))),
      outcome && usage(found),
      verdict?.findings.length > 0 && card("Findings", json(verdict.findings)),
      found.evidence.length > 0 && card("Evidence", table(found.evidence, {
        File: (file) => button(file.path, evidence(file)),
        Size: (file) => size(file.size_bytes),
        Hash: (file) => code(file.content_hash),
      })),
    ];
  });
  return [summary, output];
}
