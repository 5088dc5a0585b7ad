// A shell in a sandbox or a session. Its process's id is in the address, so a reload finds the same shell.

import { events, get, post, request, withQuery } from "./api.js";
import { Button } from "./controls.js";
import { useListener, useLoop } from "./data.js";
import { html, useEffect, useRef, useState } from "./html.js";
import { Card } from "./parts.js";
import { changed, current, go } from "./place.js";
import { Refusal } from "./refusal.js";

const SHELL = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi"];
const RETRY_MS = 1000;
const UNSENT = "\r\n[Some keys did not arrive.]\r\n";

/** A terminal holds one of the browser's six connections. So of all tabs, only the one that was last used is live. */
const tabs = new BroadcastChannel("pinfold.terminal");
tabs.onmessage = () => dispatchEvent(new Event("terminal elsewhere"));

async function openScreen(element, path) {
  const [{ Terminal }, { FitAddon }, process] = await Promise.all([import("./vendor/xterm.js"), import("./vendor/xterm-fit.js"), get(path)]);
  // A guest's links are not followed.
  const screen = new Terminal({ fontFamily: "ui-monospace, monospace", fontSize: 13, linkHandler: { activate() {} } });
  const fit = new FitAddon();
  const state = { screen, after: 0, shown: 0 };
  let [unsent, sending] = ["", false];
  screen.onData(async (keys) => {
    // While old output is shown again, the terminal would answer the questions in it a second time.
    if (state.shown < process.output_bytes && keys.startsWith("\x1b")) return;
    unsent += keys;
    if (sending) return;
    for (sending = true; unsent; ) {
      const body = new TextEncoder().encode(unsent);
      unsent = "";
      await request(`${path}/input`, { method: "POST", body }).catch((error) => error.passing && screen.write(UNSENT));
    }
    sending = false;
  });
  screen.onResize(({ cols, rows }) => post(`${path}/resize`, { columns: cols, rows }).catch(() => {}));
  screen.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  screen.loadAddon(fit);
  screen.open(element);
  screen.focus();
  const sizes = new ResizeObserver(() => fit.fit());
  sizes.observe(element);
  return Object.assign(state, { close: () => (sizes.disconnect(), screen.dispose()) });
}

function Screen({ path, again }) {
  const [element, opening] = [useRef(), useRef()];
  const [live, setLive] = useState(true);
  const [ended, setEnded] = useState(false);
  const take = () => (tabs.postMessage(null), setLive(true));
  useListener("terminal elsewhere", () => setLive(false));
  useEffect(() => (take(), () => opening.current?.then((state) => state.close(), () => {})), []);
  const error = useLoop(live, async (signal) => {
    if (!live) return;
    opening.current ??= openScreen(element.current, path);
    const state = await opening.current.catch((fault) => ((opening.current = null), Promise.reject(fault)));
    for await (const batch of events(withQuery(`${path}/events`, { after: state.after }), signal)) {
      for (const { id, type, data } of batch) {
        if (type === "exit") return setEnded(true);
        const output = data.base64 ? Uint8Array.from(atob(data.base64), (byte) => byte.charCodeAt(0)) : (data.text ?? "");
        await new Promise((resolve) => state.screen.write(output, resolve));
        state.after = state.shown = id;
      }
    }
    return RETRY_MS;
  });
  const over = ended || (error instanceof Refusal && error.status === 404);
  const hint = live ? "Shift+Tab leaves the terminal." : "Paused while another tab's terminal is in use. Click it to go on.";
  // A phone's keyboard has no Ctrl.
  const interrupt = html`<${Button} action=${() => request(`${path}/input`, { method: "POST", body: "\x03" })}>Send Ctrl-C<//>`;
  return html`
    <div class="terminal" ref=${element} onFocusIn=${take} onPointerDown=${take} />
    <div class="controls">
      ${over ? html`<span role="status">The shell has ended.</span>${again}` : html`${interrupt}<span class="dim">${error?.message ?? hint}</span>`}
    </div>`;
}

/** `at` is the path of the sandbox or the session. */
export function Terminal({ at }) {
  const { shell } = current().query;
  const start = async () => go(changed({ shell: (await post(`${at}/processes`, { command: SHELL, terminal: {} })).id }));
  const button = html`<${Button} action=${start}>Open a shell<//>`;
  const path = `${at}/processes/${encodeURIComponent(shell)}`;
  return html`<${Card} title="Terminal">${shell ? html`<${Screen} key=${shell} path=${path} again=${button} />` : button}<//>`;
}
