// A session's events as a conversation. An agent may send any JSON at all, so nothing here assumes a shape.

import { html } from "./html.js";
import { badge, block, brief, commandLine, diff } from "./parts.js";

/** The page keeps this many entries. The event stream has them all. */
const MAX_ENTRIES = 2000;
const MAX_OUTPUT_CHARACTERS = 20_000;
const CHUNKS = new Map([["agent_message_chunk", "agent"], ["agent_thought_chunk", "thought"]]);

const text = (value) => (typeof value === "string" ? value : "");
const list = (value) => (Array.isArray(value) ? value : []);
const words = (content) => (typeof content?.text === "string" ? content.text : "[not text]");
const join = (...parts) => parts.map(text).filter(Boolean).join(" ");
const given = (fields) => Object.fromEntries(Object.entries(fields ?? {}).filter(([, value]) => value !== null));

/** `requests` has the tool call of each open permission request, by its number. */
export const emptyTranscript = () => ({ entries: [], requests: new Map(), ready: false });

const toolEntry = ({ entries }, call) => entries.findLast((entry) => entry.call && entry.call.toolCallId === call?.toolCallId);

function aside({ type, data }) {
  if (type === "agent.stderr" || type === "agent.noise") return data.text;
  if (type === "permission.resolved") return `Permission: ${data.option_id ?? "cancelled"}`;
  if (type === "model.error" || type === "tool.unavailable") return data.detail;
  if (type === "egress.refused") return `Refused a connection to ${data.endpoint}`;
  if (type === "session.accessed" && (data.command || data.path || data.port)) {
    return join("Someone worked inside:", commandLine(data.command) ?? `${data.method} ${data.path ?? `port ${data.port}`}`);
  }
  if (type === "turn.ended") {
    const how = text(data.stop_reason ?? data.outcome).replaceAll("_", " ");
    return data.detail ?? (how === "end turn" ? "The turn ended." : `The turn ended: ${how}.`);
  }
  if (type === "session.ended") return data.detail;
}

export function addEvent(transcript, event) {
  const [{ entries, requests }, { id, type, data }] = [transcript, event];
  const update = type === "acp.received" && data.method === "session/update" && data.params?.update;
  const kind = update?.sessionUpdate;
  const say = (who, said) => said && entries.push({ id, who, said });
  if (type === "acp.sent" && data.method === "session/prompt") {
    say("user", data.params.prompt.map(words).join("\n"));
  } else if (CHUNKS.has(kind)) {
    if (entries.at(-1)?.who === CHUNKS.get(kind)) entries.at(-1).said += words(update.content);
    else say(CHUNKS.get(kind), words(update.content));
  } else if (kind === "user_message_chunk") {
    // Only an agent that replays its conversation says what the user said.
    if (!transcript.ready) say("user", words(update.content));
  } else if (kind === "tool_call" || kind === "tool_call_update") {
    const entry = kind === "tool_call_update" && toolEntry(transcript, update);
    if (entry) entry.call = { ...entry.call, ...given(update) };
    else entries.push({ id, call: update });
  } else if (kind === "plan") {
    say("aside", list(update.entries).map((step) => join("Plan:", step?.content, step?.status)).join("\n"));
  } else {
    say("aside", aside(event));
  }
  if (type === "session.ready") transcript.ready = true;
  if (type === "permission.requested") {
    const call = data.request?.toolCall;
    requests.set(data.permission, { ...toolEntry(transcript, call)?.call, ...given(call) });
  }
  if (type === "permission.resolved") requests.delete(data.permission);
  entries.splice(0, entries.length - MAX_ENTRIES);
}

/** What is left of two texts without the lines that they begin and end with alike. */
function change({ path, oldText, newText }) {
  const [before, after] = [oldText, newText].map((each) => (text(each) ? each.split("\n") : []));
  let [start, end] = [0, 0];
  const most = Math.min(before.length, after.length);
  while (start < most && before[start] === after[start]) start++;
  while (start + end < most && before.at(-1 - end) === after.at(-1 - end)) end++;
  const marked = (mark, lines) => lines.slice(start, lines.length - end).map((line) => mark + line);
  return diff([`diff ${text(path)}`, ...marked("-", before), ...marked("+", after)]);
}

function fields(values, most) {
  const shown = (value) => block(brief(typeof value === "string" ? value : JSON.stringify(value, null, 2), most));
  if (typeof values !== "object" || Array.isArray(values)) return values !== undefined && shown(values);
  return Object.entries(values ?? {}).map(([name, value]) => [html`<span class="dim">${name}</span>`, shown(value)]);
}

function content(call, most) {
  return list(call.content).map((part) => (part?.type === "diff" ? change(part) : block(brief(words(part?.content), most))));
}

/** In full. The API's list of open requests cuts it short, which could hide the end of a command. */
export const title = (call) => text(call.title);

/** All that a tool is about to do. Nothing is cut, since the user is asked to allow it. */
export const request = (call) => [content(call, Infinity), fields(call.rawInput, Infinity)];

function tool({ id, call }) {
  const output = list(call.content).length ? content(call, MAX_OUTPUT_CHARACTERS) : fields(call.rawOutput, MAX_OUTPUT_CHARACTERS);
  return html`<div key=${id} class="said tool">Tool: ${brief(text(call.title), 500)} ${badge(brief(text(call.status), 20))}${output}</div>`;
}

export const entry = (each) => (each.call ? tool(each) : html`<p key=${each.id} class="said ${each.who}">${each.said}</p>`);
