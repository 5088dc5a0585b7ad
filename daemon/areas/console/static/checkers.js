// Contracts' checkers with their conformance, and the verifications that they judged.

import { v1 } from "./api.js";
import { badge, card, code, facts, link, table, time } from "./dom.js";
import { listing, watch } from "./live.js";

export const checkers = (signal) => [
  listing(signal, "Implementations", v1`implementations`, {
    Stage: (found) => link("checkers", found.id, `${found.contract_name} / ${found.stage_key}`),
    Version: (found) => `${found.version}${found.current ? " (current)" : ""}${found.yanked_at ? " (yanked)" : ""}`,
    Checker: (found) => code(found.implementation),
    State: (found) => badge(found.state),
  }),
  listing(signal, "Verifications", v1`verifications`, {
    Verification: (found) => link("verifications", found.id),
    Participant: (found) => found.participant,
    Result: (found) => badge(found.result ?? found.state),
    Score: (found) => found.score,
    Created: (found) => time(found.created_at),
  }),
];

export const implementation = (signal, id) => watch(signal, v1`implementations/${id}`, (found) => [
  card(null, facts({
    Stage: `${found.contract_name} / ${found.stage_key}, version ${found.version}`,
    State: badge(found.state),
    Reason: found.state_reason,
    Checker: code(found.implementation),
    Runner: code(found.runtime_digest),
  })),
  found.conformance.map((record) => card(`Conformance ${record.state}`, time(record.created_at), table(record.fixtures, {
    Fixture: (fixture) => fixture.name,
    Expected: ({ expected }) => [badge(expected.result), " ", expected.score],
    Actual: (fixture) => [badge(fixture.result), " ", fixture.score],
    Reason: (fixture) => fixture.reason,
    Run: (fixture) => link("runs", fixture.run_id),
  }))),
]);

export const verification = (signal, id) => watch(signal, v1`verifications/${id}`, (found) => [
  card(null, facts({ Result: badge(found.result ?? found.state), Score: found.score, Participant: found.participant, Summary: found.summary_md })),
  card("Stages", table(found.stages, {
    Stage: (stage) => stage.stage_key,
    Result: (stage) => [badge(stage.result), " ", stage.sealed && badge("sealed")],
    Score: (stage) => stage.score,
    Reason: (stage) => stage.reason,
    Run: (stage) => link("runs", stage.run_id),
  })),
]);
