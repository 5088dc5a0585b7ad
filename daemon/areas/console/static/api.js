// The daemon's API. The token lives in this tab alone, and travels only in a header.

const KEY = "pinfold.token";
const RESUME_MS = 1000;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** A template tag for a path under /v1. Whatever a value holds, it stays one step. */
export const v1 = (parts, ...values) => `v1/${String.raw(parts, ...values.map(encodeURIComponent))}`;

async function request(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${token.get()}` } });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  throw new Refusal(response.status, problem.detail);
}

export const get = async (path, signal) => (await request(path, { signal })).json();
export const post = async (path, body = {}) => (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Saved as a file and never shown, since a guest wrote it. */
export async function download(path, filename) {
  const content = new Blob([await (await request(path)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: filename });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Give `take` each batch of a stream's events, to its end. EventSource cannot send a token. */
export async function follow(path, signal, take) {
  let last = 0;
  while (!signal.aborted) {
    try {
      const reader = (await request(`${path}?after=${last}`, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let pending = "", piece; !(piece = await reader.read()).done; ) {
        const frames = (pending + piece.value).split("\n\n");
        pending = frames.pop();
        const found = frames.map((frame) => /^id: (\d+)\nevent: ([^\n]*)\ndata: (.*)$/s.exec(frame)).filter(Boolean);
        last = found.at(-1)?.[1] ?? last;
        take(found.map(([, , type, data]) => ({ type, data: JSON.parse(data) })));
      }
      return;
    } catch (error) {
      if (error instanceof Refusal && error.status < 429) throw error;
      await sleep(RESUME_MS);
    }
  }
}
