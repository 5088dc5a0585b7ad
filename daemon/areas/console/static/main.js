// Signing in, and which page an address shows.

import { token, v1 } from "./api.js";
import { Identity, useRights } from "./controls.js";
import { useCutOff, useData, useListener } from "./data.js";
import { hearOtherTabs, signOutOthers } from "./handover.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "./html.js";
import { Contract, Contracts, Implementation, Verification } from "./pages/contracts.js";
import { Gate, Gates } from "./pages/gates.js";
import { Conformance, Harnesses } from "./pages/harnesses.js";
import { Build, Builds, Images } from "./pages/images.js";
import { Overview } from "./pages/overview.js";
import { Run, Runs } from "./pages/runs.js";
import { Sandbox, Sandboxes } from "./pages/sandboxes.js";
import { Secrets } from "./pages/secrets.js";
import { Session, Sessions } from "./pages/sessions.js";
import { Tenant, Tenants } from "./pages/tenants.js";
import { Usage } from "./pages/usage.js";
import { Workers } from "./pages/workers.js";
import { usePlace } from "./place.js";
import { capital } from "./refusal.js";
import { render } from "./vendor/preact.js";

/** Each has a view of all, a view of one, or both. One that is `under` another is not in the menu. */
const PAGES = new Map(Object.entries({
  overview: { all: Overview },
  runs: { all: Runs, one: Run },
  sandboxes: { all: Sandboxes, one: Sandbox },
  sessions: { all: Sessions, one: Session },
  contracts: { all: Contracts, one: Contract },
  checkers: { all: Contracts, one: Implementation, under: "contracts" },
  verifications: { all: Contracts, one: Verification, under: "contracts" },
  gates: { all: Gates, one: Gate },
  harnesses: { all: Harnesses, one: Conformance },
  images: { all: Images },
  builds: { all: Builds, one: Build },
  secrets: { all: Secrets },
  usage: { all: Usage },
  workers: { all: Workers, operator: true },
  tenants: { all: Tenants, one: Tenant, operator: true },
}));

const Frame = ({ menu, children }) => html`
  <header><span class="brand"><img src="console/icon.svg" alt="" width="22" height="22" />Pinfold</span>${menu}</header>
  ${useCutOff() && html`<p id="trouble" role="alert">The daemon does not answer. The page goes on by itself when it is back.</p>`}
  ${children}`;

function SignIn({ refusal, signIn }) {
  const input = useRef();
  const onSubmit = (event) => (event.preventDefault(), signIn(input.current.value.replace(/[^!-~]/g, "")));
  useLayoutEffect(() => input.current.focus(), []);
  return html`
    <${Frame}><main><section class="narrow"><form onSubmit=${onSubmit}>
      <h1>Sign in</h1>
      <label><span>Token</span><input ref=${input} type="password" autocomplete="off" required /></label>
      ${refusal && html`<p class="bad" role="alert">${refusal}</p>`}
      <p class="dim">Ask the operator for a token. The operator's own is in admin.token, in the daemon's state directory. The token is kept only in this tab, and in those that you open from it.</p>
      <button type="submit">Sign in</button>
    </form></section></main><//>`;
}

function Page({ signOut }) {
  const [{ page, id, query }, rights, main] = [usePlace(), useRights(), useRef()];
  const offered = new Map([...PAGES].filter(([, { operator }]) => rights.operator || !operator));
  const name = offered.has(page) ? page : "overview";
  const { all, one, under = name } = offered.get(name);
  const title = (one && id) || capital(under);
  useEffect(() => {
    document.title = `${title} · Pinfold`;
    if (!main.current.contains(document.activeElement)) main.current.focus({ preventScroll: true });
  }, [title]);
  const entry = ([key, each]) => !each.under && html`<a href="#${key}" aria-current=${key === under ? "page" : null}>${capital(key)}</a>`;
  const menu = html`
    <nav aria-label="Pages">${[...offered].map(entry)}</nav>
    <span id="account">${rights.tenant}<button type="button" onClick=${() => (signOutOthers(), signOut())}>Sign out</button></span>`;
  return html`
    <${Frame} menu=${menu}>
      <main ref=${main} tabindex="-1"><h1>${title}</h1><${(id && one) || all} key="${name}/${id}" id=${id} query=${query} /></main>
    <//>`;
}

function SignedIn({ signOut }) {
  const { value, error } = useData(v1`identity`, { once: true });
  const cannotRead = error?.status === 403 || (value && !value.token.scopes.some((scope) => ["read", "operator"].includes(scope)));
  useEffect(() => {
    if (cannotRead || error) signOut(cannotRead ? "That token may not read. The console needs one that may." : error.message);
  }, [cannotRead, error]);
  if (!value || cannotRead) return html`<${Frame}><main><p class="dim">Loading…</p></main><//>`;
  return html`<${Identity.Provider} value=${value}><${Page} signOut=${signOut} /><//>`;
}

function Console() {
  const [{ refusal }, setState] = useState({});
  const signOut = (refusal) => (token.forget(), setState({ refusal }));
  useListener("refused", ({ detail }) => token.get() && signOut(detail.message));
  useEffect(() => hearOtherTabs(() => setState({})), []);
  if (token.get()) return html`<${SignedIn} signOut=${signOut} />`;
  return html`<${SignIn} refusal=${refusal} signIn=${(text) => (token.set(text), setState({}))} />`;
}

render(html`<${Console} />`, document.getElementById("console"));
