// Building elements. A string only ever becomes a text node or an attribute's value.

const SVG = new Set(["svg", "rect", "line", "text", "title"]);
const TONES = {
  good: /^(verified|exit 0|passed|pass|succeeded|available|conformance_passed|idle)$/,
  bad: /^(refuted|error|lost|fail|exit \d+|signaled|.*failed.*)$/,
  warn: /^(inconclusive|timeout|out_of_.*|awaiting_result|sealed)$/,
  busy: /^(running|busy|starting|provisioning|closing|conformance_pending)$/,
};

const shown = (child) => child !== null && child !== undefined && child !== false;
export const fill = (node, ...children) => node.replaceChildren(...children.flat(Infinity).filter(shown));

export function el(tag, attributes = {}, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (shown(value)) node.setAttribute(name, value);
  }
  fill(node, children);
  return node;
}

export const card = (title, ...children) => el("section", { "aria-label": title }, title && el("h2", {}, title), children);
export const dim = (text) => el("span", { class: "dim" }, text);
export const code = (text) => text && el("code", { title: text }, text.replace(/(sha256:[0-9a-f]{12})[0-9a-f]{52}/, "$1"));
export const link = (page, id, text) => id && el("a", { href: `#${page}/${encodeURIComponent(id)}` }, text ?? code(id));
export const button = (text, click) => el("button", { type: "button", click }, text);
export const time = (text) => text && el("time", { datetime: text, title: text }, new Date(text).toLocaleString());
export const json = (value) => el("pre", { tabindex: 0 }, JSON.stringify(value, null, 2));

export function badge(word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].test(word)) ?? "";
  return word && el("span", { class: `badge ${tone}` }, word.replaceAll("_", " "));
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KB", "MB", "GB"][power]}`;
}

/** `columns` maps each heading to a function of the item. */
export function table(items, columns, empty = "None.") {
  if (!items.length) return dim(empty);
  const head = el("tr", {}, Object.keys(columns).map((name) => el("th", { scope: "col" }, name)));
  const rows = items.map((item) => el("tr", {}, Object.values(columns).map((cell) => el("td", {}, cell(item)))));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows));
}

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => shown(value));
  return el("dl", {}, given.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

export function gauge(title, used, most, format = (value) => +value.toFixed(2)) {
  const bar = el("progress", { value: used, max: most, "aria-label": title });
  return card(title, el("span", { class: "figure" }, format(used)), dim(` of ${format(most)}`), bar);
}

/** Add to a scrolling box, and keep its end in view unless the reader has scrolled away. */
export function grow(box, add) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  add();
  if (atEnd) box.scrollTop = box.scrollHeight;
}
