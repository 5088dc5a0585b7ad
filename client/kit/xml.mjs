// A strict reader of XML 1.0 without document types, for checking what an entry prints.

const MAX_DEPTH = 512;
const START =
  ":A-Z_a-z\\xC0-\\xD6\\xD8-\\xF6\\xF8-\\u02FF\\u0370-\\u037D\\u037F-\\u1FFF\\u200C\\u200D\\u2070-\\u218F" +
  "\\u2C00-\\u2FEF\\u3001-\\uD7FF\\uF900-\\uFDCF\\uFDF0-\\uFFFD\\u{10000}-\\u{EFFFF}";
const NAME = `[${START}][-.0-9\\xB7\\u0300-\\u036F\\u203F\\u2040${START}]*`;
const SPACE = "[ \\t\\n]";
const EQUALS = `${SPACE}*=${SPACE}*`;
const setting = (name, value) => `${SPACE}+${name}${EQUALS}(?:"${value}"|'${value}')`;
const token = (source) => new RegExp(source, "uy");

const DECLARATION = token(
  `<\\?xml${setting("version", "1\\.[0-9]+")}(?:${setting("encoding", "[A-Za-z][-\\w.]*")})?` +
    `(?:${setting("standalone", "(?:yes|no)")})?${SPACE}*\\?>`,
);
const BLANK = token(`${SPACE}+`);
const COMMENT = token("<!--([^]*?)-->");
const INSTRUCTION = token(`<\\?(${NAME})(?:${SPACE}[^]*?)??\\?>`);
const CDATA = token("<!\\[CDATA\\[([^]*?)\\]\\]>");
const TEXT = token("[^<]+");
const TAG = token(`<(${NAME})`);
const ATTRIBUTE = token(`${SPACE}+(${NAME})${EQUALS}(?:"([^<"]*)"|'([^<']*)')`);
const TAG_END = token(`${SPACE}*(/?)>`);
const CLOSING_TAG = token(`</(${NAME})${SPACE}*>`);
const ILLEGAL = /[^\t\n\r\x20-\uD7FF\uE000-\uFFFD\u{10000}-\u{10FFFF}]/u;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'" };

/** Returns the root as `{ name, attrs, children }`; a child is an element or a string. Throws if ill-formed. */
export function parseXml(text) {
  const source = text.replace(/^\uFEFF/, "").replace(/\r\n?/g, "\n");
  let at = 0;

  function fail(why) {
    const lines = source.slice(0, at).split("\n");
    throw new Error(`line ${lines.length}, column ${lines.at(-1).length + 1}: ${why}`);
  }
  function take(pattern) {
    pattern.lastIndex = at;
    const found = pattern.exec(source);
    if (found) at = pattern.lastIndex;
    return found;
  }
  function decode(raw) {
    return raw.replace(/&(?:(amp|lt|gt|quot|apos);|#([0-9]+|x[0-9a-fA-F]+);)?/g, (whole, name, number) => {
      if (name) return ENTITIES[name];
      if (!number) fail('a bare "&" or an unknown entity; write &amp;');
      const code = Number(`0${number}`);
      if (code > 0x10ffff || ILLEGAL.test(String.fromCodePoint(code))) fail(`${whole} is no XML character`);
      return String.fromCodePoint(code);
    });
  }
  function skipAside() {
    const comment = take(COMMENT);
    if (comment && /--|-$/.test(comment[1])) fail('a comment holds "--"');
    const instruction = comment ? null : take(INSTRUCTION);
    if (instruction?.[1].toLowerCase() === "xml") fail("the XML declaration is malformed or not first");
    return comment ?? instruction;
  }
  function attributes() {
    const attrs = new Map();
    for (let found; (found = take(ATTRIBUTE)); ) {
      if (attrs.has(found[1])) fail(`the attribute ${found[1]} is given twice`);
      attrs.set(found[1], decode((found[2] ?? found[3]).replace(/[\t\n]/g, " ")));
    }
    return Object.fromEntries(attrs);
  }
  function characters() {
    const plain = take(TEXT);
    if (plain?.[0].includes("]]>")) fail('text holds "]]>"; write ]]&gt;');
    return plain ? decode(plain[0]) : take(CDATA)?.[1];
  }
  function element(depth) {
    if (depth > MAX_DEPTH) fail(`elements are nested more than ${MAX_DEPTH} deep`);
    const [, name] = take(TAG) ?? fail("expected an element (a DOCTYPE is not read)");
    const node = { name, attrs: attributes(), children: [] };
    const [, empty] = take(TAG_END) ?? fail(`the tag <${name}> is malformed`);
    while (!empty) {
      if (at === source.length) fail(`<${name}> is never closed`);
      const closing = take(CLOSING_TAG);
      if (closing?.[1] === name) break;
      if (closing) fail(`</${closing[1]}> closes <${name}>`);
      if (skipAside()) continue;
      const child = characters() ?? element(depth + 1);
      const joins = typeof child === "string" && typeof node.children.at(-1) === "string";
      if (child !== "") node.children.push(joins ? node.children.pop() + child : child);
    }
    return node;
  }

  const illegal = ILLEGAL.exec(source);
  if (illegal) {
    at = illegal.index;
    fail(`U+${illegal[0].codePointAt(0).toString(16).padStart(4, "0")} is no XML character`);
  }
  take(DECLARATION);
  while (take(BLANK) ?? skipAside());
  const root = element(1);
  while (take(BLANK) ?? skipAside());
  if (at < source.length) fail("something follows the root element");
  return root;
}

/** Yields an element and every element inside it, in document order. */
export function* walk(node) {
  if (typeof node === "string") return;
  yield node;
  for (const child of node.children) yield* walk(child);
}

/** All the text inside an element. */
export function textOf(node) {
  return typeof node === "string" ? node : node.children.map(textOf).join("");
}

/** A name without its namespace prefix. */
export function localName(name) {
  return name.slice(name.indexOf(":") + 1);
}
