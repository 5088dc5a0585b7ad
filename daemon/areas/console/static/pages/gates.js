// Gates, with their progress and their transcripts.

import { download, post, v1 } from "../api.js";
import { Button, List, useRights } from "../controls.js";
import { html } from "../html.js";
import { Card, Loaded, badge, code, facts, jobState, link, table, time } from "../parts.js";
import { result as runResult, why } from "./runs.js";

const result = (gate) => badge(gate.outcome?.result ?? jobState(gate));

export function Gates() {
  const columns = {
    Gate: (gate) => link("gates", gate.id),
    Project: (gate) => gate.project,
    Round: (gate) => gate.round,
    Result: result,
    Created: (gate) => time(gate.created_at),
  };
  return html`<${List} path=${v1`gates`} columns=${columns} />`;
}

const checks = ({ outcome }) => (transcript) => outcome.checks.map((check, index) => html`
  <${Card} title=${check.name}>
    ${facts({ Status: badge(check.status), Reason: check.reason, Run: link("runs", check.run) })}
    ${table(transcript.checks[index].tests, { Test: (test) => test.name, Status: (test) => badge(test.status) }, "It reported no tests.")}
  <//>`);

export function Gate({ id }) {
  const [{ write }, at] = [useRights(), v1`gates/${id}`];
  const progress = { Step: (run) => link("runs", run.id, run.step), State: runResult, Detail: why };
  const draw = (gate) => html`
    <${Card}>
      ${facts({
        Result: result(gate),
        Reason: gate.error?.detail,
        Checks: gate.checks_touched && "The entry changes the checks, so it cannot pass.",
        Project: `${gate.project}, round ${gate.round}`,
        Base: code(gate.base),
        Commit: code(gate.commit),
        Image: code(gate.image),
        Transcript: gate.outcome && html`
          ${code(gate.outcome.transcript)} <${Button} action=${() => download(`${at}/transcript`, "gate-transcript.json")}>Download<//>`,
      })}
      ${write && gate.state === "running" && html`<div class="controls"><${Button} action=${() => post(`${at}/cancel`)}>Cancel<//></div>`}
    <//>
    ${gate.outcome
      ? html`<${Loaded} once path="${at}/transcript">${checks(gate)}<//>`
      : html`<${List} title="Progress" path=${v1`runs`} filters=${{ job: id }} columns=${progress} empty="No step has begun." />`}`;
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
