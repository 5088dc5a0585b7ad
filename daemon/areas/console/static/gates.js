// Gates and their transcripts.

import { download, get, v1 } from "./api.js";
import { badge, button, card, code, facts, link, table, time } from "./dom.js";
import { listing, live } from "./live.js";

const result = (found) => badge(found.outcome?.result ?? (found.error ? "error" : found.state));

export const gates = (signal) => listing(signal, null, v1`gates`, {
  Gate: (found) => link("gates", found.id),
  Project: (found) => found.project,
  Round: (found) => found.round,
  Result: result,
  Created: (found) => time(found.created_at),
});

export function gate(signal, id) {
  const path = v1`gates/${id}/transcript`;
  let transcript;
  const load = async () => {
    const found = await get(v1`gates/${id}`, signal);
    transcript ??= found.outcome && (await get(path, signal));
    return found;
  };
  return live(signal, load, (found) => [
    card(null, facts({
      Result: result(found),
      Error: found.error?.detail,
      Checks: found.checks_touched && "The entry changes the checks, so it cannot pass.",
      Project: `${found.project}, round ${found.round}`,
      Base: code(found.base),
      Commit: code(found.commit),
      Image: code(found.image),
      Transcript: transcript && [code(found.outcome.transcript), " ", button("Download", () => download(path, "gate-transcript.json"))],
    })),
    found.outcome?.checks.map((check, index) => card(check.name,
      facts({ Status: badge(check.status), Reason: check.reason, Run: link("runs", check.run) }),
      table(transcript.checks[index].tests, { Test: (test) => test.name, Status: (test) => badge(test.status) }, "It reported no tests."))),
  ]);
}
