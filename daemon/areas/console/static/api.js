// The daemon's API. The token lives in this tab's session storage, and travels only in a header.

import { Refusal } from "./refusal.js";

const KEY = "pinfold.token";

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

/** A template tag for a path under /v1. Whatever a value holds, it stays one step. */
export const v1 = (parts, ...values) => `v1/${String.raw(parts, ...values.map(encodeURIComponent))}`;

/** Empty values are left out, and a list is repeated. */
export function withQuery(path, query) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value ?? ""]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => value !== "")));
  return text ? `${path}${path.includes("?") ? "&" : "?"}${text}` : path;
}

export async function request(path, options = {}) {
  let response;
  try {
    response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${token.get()}`, ...options.headers } });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Refusal(0, { detail: "The daemon does not answer." });
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  const refusal = new Refusal(response.status, problem);
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: refusal }));
  throw refusal;
}

export const get = async (path, signal) => (await request(path, { signal })).json();
export const send = async (method, path, body) => (await request(path, { method, body: JSON.stringify(body) })).json();
export const post = (path, body = {}) => send("POST", path, body);
export const remove = (path) => send("DELETE", path);

/** The first `most` characters of a download, and whether there are more. */
export async function beginning(path, most, signal) {
  let text = "";
  for await (const piece of pieces(await request(path, { signal }))) {
    if ((text += piece).length > most) return { text: text.slice(0, most), cut: true };
  }
  return { text, cut: false };
}

async function* pieces(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let piece; !(piece = await reader.read()).done; ) yield piece.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Saved as a file and never shown, since a guest wrote it. */
export async function download(path, filename) {
  const content = new Blob([await (await request(path)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: filename });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Batches of server-sent events, until the reply ends. EventSource cannot send a token. */
export async function* events(path, signal) {
  let pending = "";
  for await (const piece of pieces(await request(path, { signal }))) {
    const frames = (pending + piece).split("\n\n");
    pending = frames.pop();
    const found = frames.map((frame) => /^id: (\d+)\nevent: ([^\n]*)\ndata: (.*)$/s.exec(frame)).filter(Boolean);
    if (found.length) yield found.map(([, id, type, data]) => ({ id: Number(id), type, data: JSON.parse(data) }));
  }
}
