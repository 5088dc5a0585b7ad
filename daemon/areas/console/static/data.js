// Keeping a view's data up to date.
//
// A browser has only six connections for all of its tabs, so nothing here holds one. It asks again instead.

import { events, get, withQuery } from "./api.js";
import { useEffect, useRef, useState } from "./html.js";
import { Refusal } from "./refusal.js";

const POLL_MS = 1000;
/** While a stream has news, it is read this often. */
const BUSY_MS = 150;

/** The loops that cannot reach the daemon just now. */
const cutOff = new Set();

function noteContact(loop, isCutOff) {
  if (isCutOff === cutOff.has(loop)) return;
  isCutOff ? cutOff.add(loop) : cutOff.delete(loop);
  dispatchEvent(new Event("contact"));
}

export function useCutOff() {
  const [is, set] = useState(false);
  useListener("contact", () => set(cutOff.size > 0));
  return is;
}

export function useListener(name, listener) {
  const latest = useRef();
  latest.current = listener;
  useEffect(() => {
    const call = (event) => latest.current(event);
    addEventListener(name, call);
    return () => removeEventListener(name, call);
  }, [name]);
}

/** After an action, every view looks again at once. */
export const refresh = () => dispatchEvent(new Event("refresh"));

function rest(ms) {
  return new Promise((resolve) => {
    const wake = () => (removeEventListener("refresh", wake), resolve());
    addEventListener("refresh", wake);
    setTimeout(wake, ms);
  });
}

/** Call `step` until it gives no time to rest for. A fault that may pass is tried again, and any other is given. */
export function useLoop(key, step) {
  const [failure, setFailure] = useState();
  useEffect(() => {
    const loop = new AbortController();
    (async () => {
      for (let ms = 0; ms !== undefined && !loop.signal.aborted; await rest(ms)) {
        if (document.hidden && ms) continue;
        try {
          ms = await step(loop.signal);
          noteContact(loop, false);
        } catch (error) {
          if (loop.signal.aborted) return;
          // A reply that breaks off half way is a TypeError.
          const passing = error instanceof Refusal ? error.passing : error instanceof TypeError;
          noteContact(loop, passing && error.status !== 429);
          if (!passing) return setFailure({ key, error });
          ms = POLL_MS;
        }
      }
    })();
    return () => (loop.abort(), noteContact(loop, false), setFailure());
  }, [key]);
  return failure?.key === key ? failure.error : undefined;
}

/** What `load` gives, again every second unless `once`. When `key` changes, the last value stays until the next is there. */
export function useLoaded(key, load, { once } = {}) {
  const [got, setGot] = useState({});
  const error = useLoop(key, async (signal) => {
    const value = await load(signal);
    if (!signal.aborted) setGot({ key, value });
    return once ? undefined : POLL_MS;
  });
  return { value: got.value, stale: got.key !== key, error };
}

export const useData = (path, options) => useLoaded(path, (signal) => get(path, signal), options);

/** A stream's events, folded into a state by `add`, which may change it in place. */
export function useEvents(path, begin, add) {
  const [held] = useState(() => ({ state: begin(), after: 0 }));
  const [, redraw] = useState();
  const error = useLoop(path, async (signal) => {
    let last;
    for await (const batch of events(withQuery(path, { after: held.after, follow: false }), signal)) {
      for (last of batch) add(held.state, last);
      redraw((held.after = last.id));
    }
    return last?.type === "finished" ? undefined : last ? BUSY_MS : POLL_MS;
  });
  return { value: held.state, error };
}
