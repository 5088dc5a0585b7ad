// Parts of a page that keep themselves up to date until the page is left.

import { Refusal, follow, get, sleep } from "./api.js";
import { button, card, el, fill, grow, table } from "./dom.js";

const POLL_MS = 1000;
const trouble = document.getElementById("trouble");

/** Show what went wrong, or with no error, clear what `source` showed. */
export function report(error, source) {
  if (error?.name === "AbortError" || (!error && source && trouble.source !== source)) return;
  trouble.source = source;
  trouble.hidden = !error;
  trouble.textContent = error instanceof TypeError ? "The daemon does not answer." : (error?.message ?? "");
  if (error?.status === 401) dispatchEvent(new CustomEvent("refused", { detail: error }));
}

const identity = (node) => node.getAttribute("href") ?? node.textContent;

/** Draw what `load` gives, again whenever that changes. The keyboard's place survives a redraw. */
export function live(signal, load, draw) {
  const box = el("div");
  let drawn;
  box.refresh = async () => {
    const value = await load();
    if (drawn === (drawn = JSON.stringify(value))) return;
    const focused = box.contains(document.activeElement) && identity(document.activeElement);
    fill(box, draw(value));
    if (focused) [...box.querySelectorAll("a, button, pre")].find((node) => identity(node) === focused)?.focus({ preventScroll: true });
  };
  (async () => {
    for (; !signal.aborted; await sleep(POLL_MS)) {
      if (document.hidden && drawn) continue;
      try {
        await box.refresh();
        report(null, box);
      } catch (error) {
        report(error, box);
        if (error instanceof Refusal && error.status < 429) return;
      }
    }
  })();
  return box;
}

export const watch = (signal, path, draw) => live(signal, () => get(path, signal), draw);

/** A paged table. */
export function listing(signal, title, path, columns, filters = {}) {
  const cursors = [];
  const turn = (change) => () => (change(), box.refresh());
  const query = () => new URLSearchParams({ ...filters, limit: 25, ...(cursors.length && { cursor: cursors.at(-1) }) });
  const box = live(signal, () => get(`${path}?${query()}`, signal), (page) => {
    const newer = cursors.length > 0 && button("Newer", turn(() => cursors.pop()));
    const older = page.next_cursor && button("Older", turn(() => cursors.push(page.next_cursor)));
    return card(title, table(page.items, columns), (newer || older) && el("div", { class: "controls" }, newer, older));
  });
  return box;
}

/** A live log, from a stream's `output` events. */
export function log(signal, path) {
  const text = el("pre", { tabindex: 0, role: "log" });
  const line = ({ type, data }) => ({ output: data.text, lost: "\n[The attempt was lost. Another follows.]\n" })[type] ?? "";
  follow(path, signal, (events) => grow(text, () => text.append(events.map(line).join(""))));
  return card("Log", text);
}
