// Kept sandboxes: the list, and one with its terminal and files.

import { post, remove, v1 } from "../api.js";
import { Button, Field, Filters, Form, List, New, Views, labelsOf, numberOf, useRights, wordsOf } from "../controls.js";
import { Files } from "../files.js";
import { html } from "../html.js";
import { Card, Loaded, badge, code, facts, labels, link, openedBy, resources, time } from "../parts.js";
import { address, go } from "../place.js";
import { Terminal } from "../terminal.js";
import { ImageField } from "./images.js";

const FILTERS = {
  label: { label: "Labels", hint: "Labels, as KEY=VALUE" },
  state: { label: "State", choices: ["running", "paused", "ended"] },
};

async function create({ image, memory_mb, labels }) {
  const made = await post(v1`sandboxes`, { image, limits: { memory_mb: numberOf(memory_mb) }, labels: labelsOf(labels) });
  go(address("sandboxes", made.id));
}

export function Sandboxes({ query }) {
  const columns = {
    Sandbox: (box) => link("sandboxes", box.id),
    State: (box) => badge(box.state),
    Image: (box) => code(box.image),
    Labels: (box) => labels(box.labels),
    "Opened by": openedBy,
    Created: (box) => time(box.created_at),
  };
  return html`
    ${useRights().write && html`
      <${New} title="Make a sandbox">
        <${Form} action=${create} submit="Make it">
          <${ImageField} />
          <${Field} label="Memory in MB" name="memory_mb" type="number" min="1" placeholder="1024" />
          <${Field} label="Labels for the sandbox" name="labels" placeholder="KEY=VALUE" />
        <//>
      <//>`}
    <${Filters} fields=${FILTERS} />
    <${List} path=${v1`sandboxes`} filters=${{ state: query.state, label: wordsOf(query.label) }} columns=${columns} />`;
}

export function Sandbox({ id }) {
  const [{ write }, at] = [useRights(), v1`sandboxes/${id}`];
  const views = { Terminal: () => html`<${Terminal} at=${at} />`, Files: () => html`<${Files} at=${at} />` };
  const draw = (box) => html`
    <${Card}>
      ${facts({
        State: badge(box.state),
        Reason: (box.reason ?? box.waiting_for)?.detail,
        Image: code(box.image),
        Size: resources(box.resources),
        Labels: labels(box.labels),
        Secrets: labels(box.secrets),
        "Opened by": openedBy(box),
        "When idle": box.state !== "ended" && `It is ${box.on_idle}d after ${box.idle_seconds} s.`,
        Expires: time(box.expires_at),
      })}
      ${write && box.state !== "ended" && html`
        <div class="controls">
          ${box.state === "running" && html`<${Button} key="pause" action=${() => post(`${at}/pause?wait=0`)}>Pause<//>`}
          ${box.state === "paused" && html`<${Button} key="resume" action=${() => post(`${at}/resume`)}>Resume<//>`}
          <${Button} key="remove" warning="Its files are deleted." action=${() => remove(at)}>Remove<//>
        </div>`}
    <//>
    ${write && box.state === "running" && html`<${Views} views=${views} />`}`;
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
