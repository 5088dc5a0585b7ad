// The files of a sandbox or a session. They are read only on request, since each read counts as use.

import { beginning, download, get, remove, request, withQuery } from "./api.js";
import { Button, Field, Form } from "./controls.js";
import { useLoaded } from "./data.js";
import { html, useEffect, useRef, useState } from "./html.js";
import { Card, block, dim, loaded, size, table, time } from "./parts.js";
import { changed, current } from "./place.js";

const SHOWN_CHARACTERS = 200_000;
const SHOWN_ENTRIES = 2000;

const nameOf = (path) => path.split("/").at(-1);

function trail(folder) {
  const steps = folder.split("/").filter(Boolean);
  const step = (name, count) => html`<a href=${changed({ folder: `/${steps.slice(0, count).join("/")}`, file: "" })}>${name}</a>`;
  return html`<nav class="trail" aria-label="Folder">${step("/", 0)}${steps.map((name, index) => step(`${name}/`, index + 1))}</nav>`;
}

function Content({ path, name }) {
  const content = useLoaded(path, (signal) => beginning(path, SHOWN_CHARACTERS, signal), { once: true });
  const draw = ({ text, cut }) =>
    text.includes("\0") ? dim("It is not text. Download it.") : [block(text), cut && dim("Only its start is shown.")];
  // Its link may be far down a long list.
  const card = useRef();
  useEffect(() => void card.current.scrollIntoView({ block: "nearest" }), [content.value, content.error]);
  return html`<div ref=${card}><${Card} title=${name}>${loaded(content, draw)}<//></div>`;
}

/** `at` is the path of the sandbox or the session. */
export function Files({ at }) {
  const { folder = "/workspace", file } = current().query;
  const [version, setVersion] = useState(0);
  const readAgain = () => setVersion(version + 1);
  const url = (path, route = "files") => withQuery(`${at}/${route}`, { path });
  const listing = useLoaded(`${version} ${folder}`, (signal) => get(url(folder, "files/list"), signal), { once: true });
  const upload = async ({ chosen }) => (await request(url(`${folder}/${chosen.name}`), { method: "PUT", body: chosen }), readAgain());
  const isFolder = (entry) => (entry.target_kind ?? entry.kind) === "folder";
  const isFile = (entry) => (entry.target_kind ?? entry.kind) === "file";
  const name = (entry) => {
    if (isFolder(entry)) return html`<a href=${changed({ folder: entry.path, file: "" })}>${nameOf(entry.path)}/</a>`;
    return isFile(entry) ? html`<a href=${changed({ file: entry.path })}>${nameOf(entry.path)}</a>` : nameOf(entry.path);
  };
  const columns = {
    Name: (entry) => [name(entry), entry.target && dim(` → ${entry.target}`)],
    Size: (entry) => entry.kind === "file" && size(entry.size_bytes),
    Changed: (entry) => time(entry.modified_at),
    Actions: (entry) => html`
      <div class="actions">
        ${isFile(entry) && html`<${Button} action=${() => download(url(entry.path), nameOf(entry.path))}>Download<//>`}
        <${Button} warning="It cannot be brought back." action=${async () => (await remove(url(entry.path)), readAgain())}>Delete<//>
      </div>`,
  };
  const draw = ({ items }) => [
    table(items.slice(0, SHOWN_ENTRIES), columns, "It is empty."),
    items.length > SHOWN_ENTRIES && dim(`Only the first ${SHOWN_ENTRIES} are shown.`),
  ];
  return html`
    ${file && html`<${Content} key="${version} ${file}" path=${url(file)} name=${file} />`}
    <${Card} title="Files">
      ${trail(folder)}
      ${loaded(listing, draw)}
      <${Form} action=${upload} submit="Upload" beside=${html`<${Button} action=${readAgain}>Refresh<//>`}>
        <${Field} label="A file to put in this folder. It replaces one of the same name." name="chosen" type="file" required />
      <//>
    <//>`;
}
