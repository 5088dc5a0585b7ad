// Signing in, and which page an address shows.

import { get, token, v1 } from "./api.js";
import { checkers, implementation, verification } from "./checkers.js";
import { button, el, fill } from "./dom.js";
import { gate, gates } from "./gates.js";
import { conformance, harnesses } from "./harnesses.js";
import { build, builds, images } from "./images.js";
import { report } from "./live.js";
import { overview } from "./overview.js";
import { run, runs } from "./runs.js";
import { session, sessions } from "./sessions.js";

const PAGES = new Map(Object.entries({ overview, runs, sessions, checkers, harnesses, images, builds, gates }));
const DETAILS = new Map(Object.entries({
  runs: run, sessions: session, checkers: implementation, verifications: verification, harnesses: conformance, builds: build, gates: gate,
}));
const [main, nav, account] = ["main", "nav", "#account"].map((selector) => document.querySelector(selector));
const capital = (word) => word[0].toUpperCase() + word.slice(1);
let page = new AbortController();

function signOut(error) {
  page.abort();
  token.forget();
  const input = el("input", { type: "password", id: "token", autocomplete: "off", required: "" });
  const submit = (event) => {
    event.preventDefault();
    token.set(input.value.replace(/[^!-~]/g, ""));
    show();
  };
  fill(nav);
  fill(account);
  fill(main, el("section", { class: "narrow" }, el("form", { submit },
    el("h1", {}, "Sign in"),
    el("label", { for: "token" }, "Token"),
    input,
    error && el("p", { class: "bad", role: "alert" }, error.message),
    el("p", { class: "dim" }, "The first is in admin.token, in the daemon's state directory. It stays in this tab."),
    el("button", { type: "submit" }, "Sign in"))));
  report(null);
  input.focus();
}

async function show() {
  page.abort();
  const { signal } = (page = new AbortController());
  if (!token.get()) return signOut();
  let identity;
  try {
    identity = await get(v1`identity`, signal);
  } catch (error) {
    return error.status === 401 || error.status === 403 ? signOut(error) : report(error);
  }
  const [asked, step] = location.hash.slice(1).split("/");
  const id = DETAILS.has(asked) && step && decodeURIComponent(step);
  const name = id || PAGES.has(asked) ? asked : "overview";
  report(null);
  document.title = `${id || capital(name)} · Pinfold`;
  fill(nav, [...PAGES.keys()].map((key) => el("a", { href: `#${key}`, "aria-current": key === name && "page" }, capital(key))));
  fill(account, identity.tenant.name, button("Sign out", () => signOut()));
  fill(main, el("h1", {}, id || capital(name)), id ? DETAILS.get(name)(signal, id) : PAGES.get(name)(signal, identity));
  main.focus({ preventScroll: true });
}

addEventListener("hashchange", show);
addEventListener("refused", ({ detail }) => signOut(detail));
// Whatever a button's request was refused with.
addEventListener("unhandledrejection", (event) => (event.preventDefault(), report(event.reason)));
show();
