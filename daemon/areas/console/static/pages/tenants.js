// Tenants with their quotas, tokens and usage, for the operator.

import { post, send, v1 } from "../api.js";
import { Button, Field, Form, Identity, List, New, Once, numberOf, useRights } from "../controls.js";
import { html, useContext, useState } from "../html.js";
import { Card, Loaded, badge, code, dim, facts, link, size, time } from "../parts.js";
import { Usage } from "./usage.js";

/** One that is left empty follows the daemon's config. */
const QUOTAS = {
  max_leases: "Runs at once",
  max_queued: "Runs in the queue",
  max_stored_mb: "Storage in MB",
  requests_per_second: "Requests a second",
};
const SCOPES = { "Read and write": ["read", "write"], Read: ["read"], Operator: ["operator"] };

const state = (tenant) => (tenant.disabled ? badge("disabled") : "enabled");
const tokenState = ({ revoked_at, expires_at }) => (revoked_at ? "revoked" : Date.parse(expires_at) < Date.now() ? "expired" : "active");

export function Tenants() {
  const [made, setMade] = useState();
  const columns = {
    Tenant: (tenant) => link("tenants", tenant.name, tenant.name),
    State: state,
    Weight: (tenant) => tenant.weight,
    Runs: ({ usage }) => usage.runs,
    "CPU seconds": ({ usage }) => Math.round(usage.cpu_seconds),
    Stored: ({ usage }) => size(usage.stored_bytes),
  };
  const audit = {
    When: (entry) => time(entry.at),
    Who: (entry) => code(entry.actor),
    Did: (entry) => entry.action.replaceAll("_", " "),
    To: ({ target, detail }) => [target.replace("/v1/", ""), " ", dim(Object.entries(detail).map(([key, value]) => `${key}=${value}`).join(" "))],
  };
  return html`
    <${New} title="Add a tenant">
      <${Form} action=${async ({ name }) => setMade(await post(v1`tenants`, { name: name.trim() }))} submit="Add it">
        <${Field} label="Name" name="name" required />
      <//>
      <${Once} what="the first token of ${made?.name}" text=${made?.token} />
    <//>
    <${List} path=${v1`tenants`} columns=${columns} />
    <${List} title="What operators did" name="audit" path=${v1`audit`} columns=${audit} />`;
}

function Tokens({ tenant }) {
  const [[made, setMade], identity] = [useState(), useContext(Identity)];
  const make = async ({ name, person, scopes, days, own_only }) => {
    const given = { name, person: person.trim() || undefined, own_only: !!own_only, expires_in_seconds: days ? days * 86400 : undefined };
    setMade(await post(v1`tokens`, { tenant, scopes: SCOPES[scopes], ...given }));
  };
  const revoke = (token) => {
    const warning = token.id === identity.token.id ? "You are signed in with it." : "It stops working at once.";
    return html`<${Button} warning=${warning} action=${() => post(v1`tokens/${token.id}/revoke`)}>Revoke<//>`;
  };
  const columns = {
    Token: (token) => code(token.id),
    Name: (token) => token.name,
    Person: (token) => token.person !== token.id && token.person,
    May: (token) => `${token.scopes.join(", ")}${token.own_only ? "; only its own" : ""}`,
    Expires: (token) => time(token.expires_at),
    State: (token) => badge(tokenState(token)),
    Actions: (token) => tokenState(token) === "active" && revoke(token),
  };
  return html`
    <${New} title="Make a token">
      <${Form} action=${make} submit="Make it">
        <${Field} label="Name" name="name" />
        <${Field} label="Person" name="person" />
        <${Field} label="It may" name="scopes" as="select">${Object.keys(SCOPES).map((name) => html`<option>${name}</option>`)}<//>
        <${Field} label="Days until it expires" name="days" type="number" min="1" max="36500" />
        <${Field} label="It sees only that person's own work" name="own_only" type="checkbox" />
      <//>
      <${Once} what="the token" text=${made?.token} />
    <//>
    <${List} title="Tokens" path=${v1`tokens`} filters=${{ tenant }} columns=${columns} />`;
}

export function Tenant({ id }) {
  const [rights, at] = [useRights(), v1`tenants/${id}`];
  const change = (fields) => send("PATCH", at, fields);
  const save = (fields) => change(Object.fromEntries(Object.entries(fields).map(([name, text]) => [name, numberOf(text) ?? null])));
  const draw = (tenant) => html`
    <${Card}>
      ${facts({
        State: state(tenant),
        Weight: tenant.weight,
        ...Object.fromEntries(Object.entries(QUOTAS).map(([name, label]) => [label, tenant[name]])),
        Stored: size(tenant.usage.stored_bytes),
        Created: time(tenant.created_at),
      })}
      ${id !== rights.tenant && html`
        <div class="controls">
          ${tenant.disabled
            ? html`<${Button} key="on" action=${() => change({ disabled: false })}>Enable<//>`
            : html`<${Button} key="off" warning="All of its tokens are then refused." action=${() => change({ disabled: true })}>Disable<//>`}
        </div>`}
    <//>
    <${New} title="Change its share and quotas">
      <${Form} keep action=${save} submit="Save">
        <${Field} label="Weight" name="weight" type="number" step="any" value=${tenant.weight} required />
        ${Object.entries(QUOTAS).map(([name, label]) => html`
          <${Field} label=${label} name=${name} type="number" step="any" value=${tenant[name] ?? ""} placeholder="As in the config" />`)}
      <//>
    <//>
    <${Tokens} tenant=${id} />
    <${Usage} tenant=${id} />`;
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
