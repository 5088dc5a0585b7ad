// A tenant's secrets. A value goes in, and is never shown.

import { remove, send, v1 } from "../api.js";
import { Button, Field, Form, List, New, useRights } from "../controls.js";
import { html } from "../html.js";
import { badge, time } from "../parts.js";

/** As on the command line, a single line is stored without its line ending. */
const set = ({ name, value }) => send("PUT", v1`secrets/${name.trim()}`, { text: value.replace(/^(.*)\r?\n$/, "$1") });

export function Secrets() {
  const { write, changeShared } = useRights();
  const pathOf = ({ name }) => (name.startsWith("login:") ? v1`registry-logins/${name.slice("login:".length)}` : v1`secrets/${name}`);
  const columns = {
    Secret: (secret) => secret.name,
    Whose: (secret) => secret.person ?? "the tenant's",
    State: (secret) => (secret.usable ? "set" : html`${badge("lost")} The daemon lacks its key. Set it again.`),
    Changed: (secret) => time(secret.updated_at),
    Actions: write && ((secret) => (changeShared || secret.person) && html`
      <${Button} warning="Work that names it will be refused." action=${() => remove(pathOf(secret))}>Remove<//>`),
  };
  return html`
    ${write && html`
      <${New} title="Set a secret">
        <${Form} action=${set} submit="Set it">
          <${Field} label="Name" name="name" required pattern="\\s*\\w[^\\/]*" title="Letters, digits and . _ -" />
          <${Field} label="Value" name="value" as="textarea" class="hidden-text" required />
        <//>
      <//>`}
    <${List} path=${v1`secrets`} columns=${columns} />`;
}
