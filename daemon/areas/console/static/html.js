// The template tag that every view is written with. A string only ever becomes a text node or an attribute's value.

import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { useContext, useEffect, useLayoutEffect, useRef, useState } from "./vendor/preact-hooks.js";

/** Control and direction characters, apart from line ends, tabs, and the joiners that scripts and emoji need. */
const INVISIBLE = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** Other people's text could hide or reorder itself, so every text on the page shows such characters as escapes. */
function visible(child) {
  if (Array.isArray(child)) return child.map(visible);
  if (typeof child !== "string") return child;
  return child.replaceAll("\r\n", "\n").replace(INVISIBLE, (found) => `\\u{${found.codePointAt(0).toString(16).toUpperCase()}}`);
}

export const html = htm.bind(function (type, attributes, ...children) {
  // htm would otherwise hand out one node again for each use of a template that has no values.
  this[0] = 3;
  return h(type, attributes, ...children.map(visible));
});
