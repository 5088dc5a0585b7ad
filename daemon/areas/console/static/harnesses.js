// Harness profiles and their conformance.

import { v1 } from "./api.js";
import { badge, card, code, facts, json, link, table, time } from "./dom.js";
import { listing, watch } from "./live.js";

export const harnesses = (signal) => [
  listing(signal, "Profiles", v1`harness-profiles`, {
    Profile: (found) => found.name,
    Version: (found) => found.version,
    Conformance: (found) => link("harnesses", found.conformance, badge(found.verified ? "verified" : "failed")) ?? badge("not verified"),
    Realized: (found) => found.realized.join(", "),
  }),
  listing(signal, "Conformance", v1`harness-conformances`, {
    Conformance: (found) => link("harnesses", found.id),
    Of: ({ subject }) => subject.name ?? code(subject.contract.image),
    State: (found) => badge(found.state),
    Created: (found) => time(found.created_at),
  }),
];

export const conformance = (signal, id) => watch(signal, v1`harness-conformances/${id}`, ({ state, subject, error, findings }) => [
  card(null, facts({
    State: badge(state),
    Error: error?.detail,
    Harness: subject.name,
    Image: code(subject.contract.image),
    Session: link("sessions", findings?.session),
  })),
  findings && [
    card("Rules", table(findings.rules, {
      Rule: (rule) => rule.name,
      Result: (rule) => badge(rule.passed ? "passed" : "failed"),
      Detail: (rule) => rule.detail,
    })),
    card("Capabilities", table(findings.capabilities, {
      Capability: (found) => found.name,
      Declared: (found) => (found.declared ? "yes" : "no"),
      Realized: (found) => (found.realized ? "yes" : "no"),
      Detail: (found) => found.detail,
    })),
    card("Posture, seen from outside", json(findings.posture)),
  ],
]);
