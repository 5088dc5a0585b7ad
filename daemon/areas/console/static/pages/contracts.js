// Contracts with their rankings, their checkers, and the verifications that those judged.

import { post, v1 } from "../api.js";
import { Button, List, useRights } from "../controls.js";
import { html } from "../html.js";
import { Card, Loaded, badge, code, facts, link, size, table, time } from "../parts.js";
import { changed } from "../place.js";

const late = (score) => score.after_label_release && html`${" "}${badge("late")} sent after the labels were released`;
const hasSeal = (contract) => contract.stages.some((stage) => stage.sealed);
const labelState = (contract) => (contract.labels_released_at ? ["released ", time(contract.labels_released_at)] : hasSeal(contract) && badge("sealed"));

function Ranking({ contract, order }) {
  const columns = {
    Rank: (score) => score.rank,
    Participant: (score) => score.participant ?? "the organiser",
    Score: (score) => html`${score.score ?? badge(score.result)}${late(score)}`,
    Submitted: (score) => link("verifications", score.id, time(score.created_at)),
  };
  const path = v1`contracts/${contract.id}/ranking`;
  return html`<${List} title="Ranking" name="ranking" path=${path} filters=${{ order }} columns=${columns} empty="Nothing is verified yet." />`;
}

export function Contracts() {
  const columns = {
    Contract: (contract) => link("contracts", contract.name, contract.name),
    Revision: (contract) => contract.revision,
    Stages: (contract) => contract.stages.map((stage) => stage.key).join(", "),
    Labels: labelState,
    Created: (contract) => time(contract.created_at),
  };
  return html`<${List} path=${v1`contracts`} columns=${columns} empty="There is none. Upload one with pinfold verifier upload." />`;
}

export function Contract({ id, query }) {
  const { changeShared } = useRights();
  const checkers = {
    Stage: (found) => link("checkers", found.id, found.stage_key),
    Version: (found) => `${found.version}${found.current ? " (current)" : ""}${found.yanked_at ? " (yanked)" : ""}`,
    Checker: (found) => code(found.implementation),
    State: (found) => badge(found.state),
  };
  const submissions = {
    Verification: (score) => link("verifications", score.id),
    Participant: (score) => score.participant,
    Result: (score) => badge(score.result ?? score.state),
    Score: (score) => [score.score, late(score)],
    Created: (score) => time(score.created_at),
  };
  const [order, other] = query.order === "lowest" ? ["lowest", "highest"] : ["highest", "lowest"];
  const release = () => post(v1`contracts/${id}/release-labels`);
  const draw = (contract) => html`
    <${Card}>
      ${facts({
        Description: contract.description,
        Revision: contract.revision,
        Labels: labelState(contract),
        Best: contract.result_kind === "score" && html`
          The ${order} score. <a href=${changed({ order: other, ranking: "" })}>Rank the ${other} first.</a>`,
      })}
      ${changeShared && hasSeal(contract) && !contract.labels_released_at && html`
        <div class="controls">
          <${Button} warning="Sealed logs and evidence become readable, for good." action=${release}>Release the labels<//>
        </div>`}
    <//>
    <${Ranking} contract=${contract} order=${order} />
    <${List} title="Submissions" path=${v1`verifications`} filters=${{ contract: id }} columns=${submissions} />
    <${Card} title="Checkers">${table(contract.implementations, checkers)}<//>`;
  return html`<${Loaded} path=${v1`contracts/${id}`}>${draw}<//>`;
}

export function Implementation({ id }) {
  const fixtures = {
    Fixture: (fixture) => fixture.name,
    Expected: ({ expected }) => html`${badge(expected.result)} ${expected.score}`,
    Actual: (fixture) => html`${badge(fixture.result)} ${fixture.score}`,
    Reason: (fixture) => fixture.reason,
    Run: (fixture) => link("runs", fixture.run_id),
  };
  const draw = (found) => html`
    <${Card}>
      ${facts({
        Contract: link("contracts", found.contract_name, found.contract_name),
        Stage: `${found.stage_key}, version ${found.version}`,
        State: badge(found.state),
        Reason: found.state_reason,
        Checker: code(found.implementation),
        Image: code(found.runtime_digest),
      })}
    <//>
    ${found.conformance.map((record) => html`
      <${Card} key=${record.id} title="Conformance ${record.state}">${time(record.created_at)}${table(record.fixtures, fixtures)}<//>`)}`;
  return html`<${Loaded} path=${v1`implementations/${id}`}>${draw}<//>`;
}

export function Verification({ id }) {
  const { write } = useRights();
  const stages = (found) => ({
    Stage: (stage) => stage.stage_key,
    Result: (stage) => html`${badge(stage.result ?? found.state)} ${stage.sealed && badge("sealed")}`,
    Score: (stage) => stage.score,
    Reason: (stage) => stage.reason,
    Run: (stage) => link("runs", stage.run_id),
  });
  const draw = (found) => html`
    <${Card}>
      ${facts({
        Result: badge(found.result ?? found.state),
        Score: (found.score !== null || found.after_label_release) && html`${found.score}${late(found)}`,
        Contract: html`<${Loaded} once path=${v1`contracts/${found.contract_id}`}>${({ name }) => link("contracts", name, name)}<//>`,
        Participant: found.participant,
        Submitted: time(found.created_at),
        Files: found.artifacts.map((file) => `${file.role}: ${file.filename}, ${size(file.size_bytes)}`).join("\n"),
        Summary: found.summary_md,
      })}
      ${write && ["running", "awaiting_result"].includes(found.state) && html`
        <div class="controls"><${Button} action=${() => post(v1`verifications/${id}/cancel`)}>Cancel<//></div>`}
    <//>
    <${Card} title="Stages">${table(found.stages, stages(found))}<//>`;
  return html`<${Loaded} path=${v1`verifications/${id}`}>${draw}<//>`;
}
