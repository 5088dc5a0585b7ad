// What pages are made of, apart from what the user acts with.

import { useData, useEvents } from "./data.js";
import { html, useLayoutEffect, useRef } from "./html.js";
import { address } from "./place.js";

const TONES = {
  good: /^(verified|exit 0|passed|pass|succeeded|available|conformance_passed|idle|ready|completed|restored)$/,
  bad: /^(refuted|error|lost|fail|exit \d+|signaled|wrong_output|unresponsive|away|.*failed.*)$/,
  warn: /^(inconclusive|(total_)?timeout|out_of_.*|.*_limit|awaiting_result|waits_for_an_answer|sealed|draining|late|disabled)$/,
  busy: /^(running|busy|starting|provisioning|closing|conformance_pending|in_progress)$/,
};
/** The page keeps this much of a log's end. */
const LOG_CHARACTERS = 1_000_000;
const COLOURS = /\x1b\[[0-9;]*m/g;
const DIFF_HEADING = /^(diff |@@|(new|deleted) file |(--- "?a|\+\+\+ "?b)\/|(---|\+\+\+) \/dev\/null)/;

const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";

export const dim = (text) => html`<span class="dim">${text}</span>`;
export const code = (text) => text && html`<code title=${text}>${text.replace(/(sha256:[0-9a-f]{12})[0-9a-f]{52}/, "$1")}</code>`;
export const link = (page, id, text) => id && html`<a href=${address(page, id)}>${text ?? code(id)}</a>`;
export const time = (text) => text && html`<time datetime=${text} title=${text}>${new Date(text).toLocaleString()}</time>`;
export const block = (text) => html`<pre tabindex="0">${text}</pre>`;
export const json = (value) => block(JSON.stringify(value, null, 2));
export const seconds = (ms) => `${+(ms / 1000).toFixed(3)} s`;
export const brief = (text, most) => (text?.length > most ? `${text.slice(0, most)}…` : text);
const word = (text) => (/^[\w./=:-]+$/.test(text) ? text : JSON.stringify(text));
export const commandLine = (words) => words?.map(word).join(" ");
export const labels = (given) => Object.entries(given).map(([key, value]) => `${key}=${word(value)}`).join(" ");
/** A token that was given no person stands for itself, which tells a reader nothing. */
export const openedBy = ({ opened_by: by }) => by?.person !== by?.token && by.person;
/** The API gives a kept sandbox's runs and leases the kind `session`. */
export const kindOf = (work) => (work.sandbox ? "sandbox" : work.kind);
export const resources = ({ vcpu, memory_mb, disk_mb }) => `${vcpu} vCPU, ${memory_mb} MB of memory, ${disk_mb} MB of disk`;

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KB", "MB", "GB"][power]}`;
}

export function badge(name) {
  const tone = Object.keys(TONES).find((each) => TONES[each].test(name)) ?? "";
  return name && html`<span class="badge ${tone}">${name.replaceAll("_", " ")}</span>`;
}

/** The API reports a cancelled job as one with an error. */
export const jobState = ({ state, error }) => (!error ? state : error.code === "cancelled" ? "cancelled" : "error");

export const Card = ({ title, children }) => html`<section aria-label=${title}>${title && html`<h2>${title}</h2>`}${children}</section>`;

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => isShown(value));
  return html`<dl>${given.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

/** `columns` maps each heading to a function of the item. A row keeps its elements for as long as its item is listed. */
export function table(items, columns, empty = "None.") {
  if (!items.length) return dim(empty);
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const row = (item, index) => html`
    <tr key=${item.id ?? item.run ?? item.path ?? item.name ?? index}>
      ${shown.map(([name, cell]) => html`<td data-label=${name}>${wrapped(cell(item, index))}</td>`)}
    </tr>`;
  return html`
    <table>
      <thead><tr>${shown.map(([name]) => html`<th scope="col">${name}</th>`)}</tr></thead>
      <tbody>${items.map(row)}</tbody>
    </table>`;
}

/** On a phone, a cell with nothing in it is left out. */
const wrapped = (value) => ([value].flat().some(isShown) ? html`<div>${value}</div>` : null);

export function gauge(title, used, most, format = (value) => +value.toFixed(2)) {
  return html`
    <${Card} title=${title}>
      <span class="figure">${format(used)}</span>${dim(` of ${format(most)}`)}
      <progress value=${used} max=${most} aria-label=${title} />
    <//>`;
}

/** Draw what `useData` and its like give. */
export function loaded({ value, error }, draw) {
  if (error) return html`<p class="bad" role="alert">${error.message}</p>`;
  return value === undefined ? html`<p class="dim">Loading…</p>` : draw(value);
}

export const Loaded = ({ path, once, children }) => loaded(useData(path, { once }), children);

/** A box whose end stays in view as it grows, unless the reader has scrolled away. */
export function Growing({ as, children, ...attributes }) {
  const [box, atEnd] = [useRef(), useRef(true)];
  const onScroll = ({ target }) => (atEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 8);
  useLayoutEffect(() => {
    if (atEnd.current) box.current.scrollTop = box.current.scrollHeight;
  });
  return html`<${as} ref=${box} role="log" tabindex="0" onScroll=${onScroll} ...${attributes}>${children}<//>`;
}

const LOG_LINES = {
  output: ({ text }) => text,
  step: ({ index, name, ending, exit_code }) => `[${name ?? `Step ${index + 1}`}: ${ending === "exited" ? `exit ${exit_code}` : ending}]\n`,
  lost: () => "\n[The attempt was lost. Another follows.]\n",
};

function addToLog(log, { id, type, data }) {
  const text = LOG_LINES[type]?.(data);
  if (!text) return;
  log.pieces.push(html`<span key=${id}>${text.replace(COLOURS, "")}</span>`);
  log.lengths.push(text.length);
  for (log.length += text.length; log.length > LOG_CHARACTERS; log.cut = true) {
    log.length -= log.lengths.shift();
    log.pieces.shift();
  }
}

/** A live log, from a stream's `output` events. */
export function Log({ path, children }) {
  const log = useEvents(path, () => ({ pieces: [], lengths: [], length: 0 }), addToLog);
  return html`
    <${Card} title="Log">
      ${log.value.cut && html`<p class="dim">Only its end is shown.</p>`}
      ${loaded(log, ({ pieces }) => html`<${Growing} as="pre">${pieces}<//>`)}
      ${children}
    <//>`;
}

/** The lines of a diff, coloured by their first character. */
export function diff(lines) {
  const tone = (line) => (DIFF_HEADING.test(line) ? "dim" : { "+": "good", "-": "bad" }[line[0]]);
  return block(lines.filter((line) => !line.startsWith("index ")).map((line) => html`<span class=${tone(line)}>${line}${"\n"}</span>`));
}
