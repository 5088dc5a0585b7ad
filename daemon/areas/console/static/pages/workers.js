// The hosts that run sandboxes, for the operator.

import { post, remove, v1 } from "../api.js";
import { Button, Field, Form, List, New, Once, wordsOf } from "../controls.js";
import { html, useState } from "../html.js";
import { badge, size, time } from "../parts.js";

const megabytes = (mb) => size(mb * 2 ** 20);

function actions({ name, state }) {
  const [at, draining] = [v1`workers/${name}`, state === "draining"];
  return html`
    <div class="actions">
      <${Button} action=${() => post(`${at}/${draining ? "undrain" : "drain"}`)}>${draining ? "Take work again" : "Drain"}<//>
      <${Button} warning="What it is running is lost." action=${() => remove(at)}>Remove<//>
    </div>`;
}

export function Workers() {
  const [added, setAdded] = useState();
  const add = async ({ name, pools, trusted }) => setAdded(await post(v1`workers`, { name, pools: wordsOf(pools), trusted: !!trusted }));
  const columns = {
    Worker: (worker) => worker.name,
    State: (worker) => html`${badge(worker.state)} ${worker.trouble}`,
    Pools: (worker) => `${worker.pools.join(", ")}${worker.trusted ? " (trusted)" : ""}`,
    Leases: ({ used }) => used.leases,
    vCPU: ({ used, contact }) => contact && `${used.vcpu} of ${contact.vcpu}`,
    Memory: ({ used, contact }) => contact && `${megabytes(used.memory_mb)} of ${megabytes(contact.memory_mb)}`,
    Version: ({ contact }) => contact?.version,
    "Last contact": ({ contact }) => (contact ? time(contact.at) : "never"),
    Actions: actions,
  };
  return html`
    <${New} title="Add a worker">
      <${Form} action=${add} submit="Add it">
        <${Field} label="Name" name="name" required />
        <${Field} label="Pools" name="pools" value="default" required />
        <${Field} label="Trusted with sealed inputs, secrets and git credentials" name="trusted" type="checkbox" />
      <//>
      <${Once} what="the join token of ${added?.name}" text=${added?.join}>
        Save it as a file on the new host, and there run <code>sudo scripts/install --worker --join-file FILE</code>.
      <//>
    <//>
    <${List} path=${v1`workers`} columns=${columns} empty="There is none apart from the daemon's own host." />`;
}
