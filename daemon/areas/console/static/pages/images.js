// Images, and the builds that make them.

import { post, v1 } from "../api.js";
import { Button, Field, List, useRights } from "../controls.js";
import { useData } from "../data.js";
import { html } from "../html.js";
import { Card, Loaded, Log, badge, code, facts, link, size, time } from "../parts.js";

/** A field that offers the tenant's images. */
export function ImageField() {
  const own = useData(v1`images?limit=200`, { once: true }).value?.items ?? [];
  const names = new Set(["builtin:python", "builtin:node", ...own.flatMap(({ names, image }) => (names.length ? names : [image]))]);
  return html`
    <${Field} label="Image" name="image" value="builtin:python" list="images" required />
    <datalist id="images">${[...names].map((name) => html`<option value=${name} />`)}</datalist>`;
}

export function Images() {
  const columns = {
    Image: (found) => code(found.image),
    Names: (found) => found.names.join(", "),
    Source: (found) => found.source,
    Size: (found) => size(found.size_bytes),
    State: (found) => badge(found.state),
    Detail: (found) => found.state_reason ?? (found.progress && `${size(found.progress.downloaded_bytes)} downloaded`),
  };
  return html`<${List} path=${v1`images`} columns=${columns} />`;
}

export function Builds() {
  const columns = {
    Build: (build) => link("builds", build.id),
    Source: (build) => build.repository ?? "a folder",
    State: (build) => badge(build.state),
    Created: (build) => time(build.created_at),
  };
  return html`<${List} path=${v1`builds`} columns=${columns} />`;
}

export function Build({ id }) {
  const [{ write }, at] = [useRights(), v1`builds/${id}`];
  const draw = (build) => html`
    <${Card}>
      ${facts({
        State: badge(build.state),
        "Waits for": build.waiting_for?.detail,
        Reason: build.failure?.detail,
        Repository: build.repository,
        Commit: code(build.commit),
        Image: build.image,
        Release: code(build.release),
      })}
      ${write && !build.finished_at && html`<div class="controls"><${Button} action=${() => post(`${at}/cancel`)}>Cancel<//></div>`}
    <//>
    <${Log} path="${at}/events" />`;
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
