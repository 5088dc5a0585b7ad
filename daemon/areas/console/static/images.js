// Images, and the builds that make them.

import { post, v1 } from "./api.js";
import { badge, button, card, code, el, facts, link, size, time } from "./dom.js";
import { listing, log, watch } from "./live.js";

export const images = (signal) => listing(signal, null, v1`images`, {
  Image: (found) => code(found.image),
  Names: (found) => found.names.join(", "),
  Source: (found) => found.source,
  Size: (found) => size(found.size_bytes),
  State: (found) => badge(found.state),
  Detail: (found) => found.state_reason ?? (found.progress && `${size(found.progress.downloaded_bytes)} downloaded`),
});

export const builds = (signal) => listing(signal, null, v1`builds`, {
  Build: (found) => link("builds", found.id),
  Source: (found) => found.repository ?? "a folder",
  State: (found) => badge(found.state),
  Created: (found) => time(found.created_at),
});

export const build = (signal, id) => [
  watch(signal, v1`builds/${id}`, (found) => card(null, facts({
    State: badge(found.state),
    "Waits for": found.waiting_for?.detail,
    Failure: found.failure?.detail,
    Step: found.failure?.step,
    Repository: found.repository,
    Commit: code(found.commit),
    Image: found.image,
    Release: code(found.release),
  }), !found.finished_at && el("div", { class: "controls" }, button("Cancel", () => post(v1`builds/${id}/cancel`))))),
  log(signal, v1`builds/${id}/events`),
];
