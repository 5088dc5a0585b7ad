// What the user acts with: buttons, forms, filters and pages of a list.

import { withQuery } from "./api.js";
import { refresh, useData } from "./data.js";
import { html, useContext, useRef, useState } from "./html.js";
import { Card, loaded, table } from "./parts.js";
import { changed, current, go } from "./place.js";
import { createContext } from "./vendor/preact.js";

/** A second press within this time belongs to the first, however quickly that was answered. */
const PRESS_MS = 500;
const PAGE_ROWS = 25;

// The second click of a double-click might land on whatever the first has put in the button's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("a, button")) event.preventDefault(), event.stopPropagation();
}, true);

/** Who is signed in. */
export const Identity = createContext();

/** What the token may do. Pages offer nothing else. */
export function useRights() {
  const { token, tenant } = useContext(Identity);
  const operator = token.scopes.includes("operator");
  const write = operator || token.scopes.includes("write");
  return { operator, write, changeShared: write && !token.own_only, tenant: tenant.name };
}

/** Runs one action at a time, and keeps its refusal until the next try. */
function useAction() {
  const working = useRef(false);
  const [{ busy, error }, setState] = useState({});
  const perform = async (action, form) => {
    if (working.current) return;
    working.current = true;
    setState({ busy: true });
    const pressed = new Promise((resolve) => setTimeout(resolve, PRESS_MS));
    let error;
    try {
      await action();
    } catch (refusal) {
      refusal.word?.(form);
      error = refusal;
    }
    refresh();
    await pressed;
    working.current = false;
    setState({ error });
  };
  const refusal = error && html`
    <span class="refusal" role="alert">${error.message} <button type="button" onClick=${() => setState({})}>Dismiss</button></span>`;
  return { busy, perform, refusal };
}

/** With `warning`, it asks first. It is never `disabled`, which would take the keyboard's focus away. */
export function Button({ action, warning, children, ...attributes }) {
  const { busy, perform, refusal } = useAction();
  const [asking, setAsking] = useState(false);
  const press = () => perform(warning ? () => setAsking(!asking) : action);
  return html`
    <button type="button" aria-disabled=${busy} onClick=${press} ...${attributes}>${asking ? "Never mind" : children}</button>
    ${asking && html`
      <span class="warning">
        ${warning} <${Button} class="danger" action=${async () => (await action(), setAsking(false))}>Yes, ${children.toLowerCase()}<//>
      </span>`}
    ${refusal}`;
}

/** `action` gets the fields by name. They are the browser's own, so no redraw disturbs what is being typed. */
export function Form({ action, submit, keep, children, beside, formRef, ...attributes }) {
  const { busy, perform, refusal } = useAction();
  const onSubmit = (event) => {
    const form = event.target;
    event.preventDefault();
    perform(async () => {
      await action(Object.fromEntries(new FormData(form)));
      if (!keep) form.reset();
    }, form);
  };
  return html`
    <form ref=${formRef} onSubmit=${onSubmit} ...${attributes}>
      ${children}
      <div class="controls"><button type="submit" aria-disabled=${busy}>${submit}</button>${beside}${refusal}</div>
    </form>`;
}

export const Field = ({ label, as = "input", value, children, ...attributes }) => html`
  <label class=${as}>
    <span>${label}</span>
    <${as} autocomplete="off" autocapitalize="off" spellcheck=${false} defaultValue=${value} ...${attributes}>${children}<//>
  </label>`;

export const numberOf = (text) => (text === "" ? undefined : Number(text));
export const wordsOf = (text) => text?.split(/\s+/).filter(Boolean) ?? [];

export function labelsOf(text) {
  const pairs = wordsOf(text).map((pair) => /^([^=]+)=(.*)$/.exec(pair)?.slice(1));
  if (pairs.includes(undefined)) throw new Error("Write each label as KEY=VALUE, with spaces between them.");
  return Object.fromEntries(pairs);
}

/** A form that is folded away until it is wanted. */
export const New = ({ title, children }) => html`<details><summary>${title}</summary>${children}</details>`;

/** Fields whose values are in the address. Each is a text, or one of `choices`. */
export function Filters({ fields }) {
  const { query } = current();
  const apply = (event) => {
    event.preventDefault();
    go(changed({ ...Object.fromEntries(new FormData(event.currentTarget)), page: "" }));
  };
  const field = ([name, { label, choices, hint }]) => choices
    ? html`<select name=${name} aria-label=${label} value=${query[name] ?? ""}>
        <option value="">Any ${label.toLowerCase()}</option>
        ${choices.map((choice) => html`<option value=${choice}>${choice.replaceAll("_", " ")}</option>`)}
      </select>`
    : html`<input type="search" name=${name} aria-label=${label} placeholder=${hint} ref=${showing(query[name] ?? "")} />`;
  return html`
    <form class="controls" role="search" onSubmit=${apply} onChange=${(event) => event.target.options && apply(event)}>
      ${Object.entries(fields).map(field)}<button type="submit">Search</button>
    </form>`;
}

/** Put the address's value in a field when that changes, and leave the field to the user otherwise. */
const showing = (value) => (input) => {
  if (input && input.defaultValue !== value) input.value = input.defaultValue = value;
};

/** A list in pages. The cursors that led to this page are in the address, under `name`. */
export function List({ title, path, filters = {}, name = "page", columns, empty }) {
  const cursors = current().query[name]?.split(",") ?? [];
  const data = useData(withQuery(path, { ...filters, limit: PAGE_ROWS, cursor: cursors.at(-1) }));
  const rows = useRef();
  const turn = (to) => () => {
    if (data.stale) return;
    go(changed({ [name]: to.join(",") }));
    // The buttons are below the list, and the next page is read from its top.
    if (rows.current.getBoundingClientRect().top < 0) rows.current.scrollIntoView();
  };
  const draw = ({ items, next_cursor }) => html`
    <div ref=${rows} aria-busy=${data.stale}>${table(items, columns, empty)}</div>
    ${(cursors.length > 0 || next_cursor) && html`
      <div class="controls">
        ${cursors.length > 0 && html`<${Button} key="newer" action=${turn(cursors.slice(0, -1))}>Newer<//>`}
        <span class="dim">Page ${cursors.length + 1}</span>
        ${next_cursor && html`<${Button} key="older" action=${turn([...cursors, next_cursor])}>Older<//>`}
      </div>`}`;
  return html`<${Card} title=${title}>${loaded(data, draw)}<//>`;
}

/** One of several views of a thing. Each is a function, or false if it is not on offer. */
export function Views({ views }) {
  const names = Object.keys(views).filter((name) => views[name]);
  const shown = names.find((name) => name.toLowerCase() === current().query.view) ?? names[0];
  const tab = (name) => html`<a href=${changed({ view: name.toLowerCase() })} aria-current=${name === shown ? "page" : null}>${name}</a>`;
  return shown && html`<nav class="views" aria-label="Views">${names.map(tab)}</nav><div key=${shown}>${views[shown]()}</div>`;
}

/** A secret that the daemon shows only once. */
export function Once({ what, text, children }) {
  const [copied, setCopied] = useState();
  const copy = async () => (await navigator.clipboard.writeText(text), setCopied(text));
  return text && html`
    <p role="status">Copy ${what} now. It is not shown again. ${children}</p>
    <pre class="once" tabindex="0">${text}</pre>
    <div class="controls"><${Button} action=${copy}>${copied === text ? "Copied" : "Copy"}<//></div>`;
}
