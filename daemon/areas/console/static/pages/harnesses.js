// Harness profiles and their conformance.

import { post, v1 } from "../api.js";
import { Button, List, useRights } from "../controls.js";
import { html } from "../html.js";
import { Card, Loaded, badge, code, facts, jobState, json, link, table, time } from "../parts.js";

const yes = (is) => (is ? "yes" : "no");

export function Harnesses() {
  const profiles = {
    Profile: (found) => found.name,
    Version: (found) => found.version,
    Conformance: (found) => link("harnesses", found.conformance, badge(found.verified ? "verified" : "failed")) ?? badge("not verified"),
    Realized: (found) => found.realized.join(", "),
  };
  const tests = {
    Conformance: (found) => link("harnesses", found.id),
    Of: ({ subject }) => subject.name ?? code(subject.contract.image),
    State: (found) => badge(jobState(found)),
    Created: (found) => time(found.created_at),
  };
  return html`
    <${List} title="Profiles" name="profiles" path=${v1`harness-profiles`} columns=${profiles} />
    <${List} title="Conformance" path=${v1`harness-conformances`} columns=${tests} />`;
}

export function Conformance({ id }) {
  const [{ write }, at] = [useRights(), v1`harness-conformances/${id}`];
  const rules = { Rule: (rule) => rule.name, Result: (rule) => badge(rule.passed ? "passed" : "failed"), Detail: (rule) => rule.detail };
  const capabilities = {
    Capability: (found) => found.name,
    Declared: (found) => yes(found.declared),
    Realized: (found) => yes(found.realized),
    Detail: (found) => found.detail,
  };
  const draw = ({ state, subject, error, findings }) => html`
    <${Card}>
      ${facts({
        State: badge(jobState({ state, error })),
        Reason: error?.detail,
        Harness: subject.name,
        Image: code(subject.contract.image),
        Session: link("sessions", findings?.session),
      })}
      ${write && state === "running" && html`<div class="controls"><${Button} action=${() => post(`${at}/cancel`)}>Cancel<//></div>`}
    <//>
    ${findings && html`
      <${Card} title="Rules">${table(findings.rules, rules)}<//>
      <${Card} title="Capabilities">${table(findings.capabilities, capabilities)}<//>
      <${Card} title="Posture, seen from outside">${json(findings.posture)}<//>`}`;
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
