// Sessions: the list, and one transcript with its prompt box.

import { download, follow, post, v1 } from "./api.js";
import { badge, button, card, el, facts, grow, link, time } from "./dom.js";
import { listing, watch } from "./live.js";

/** The page keeps this many entries. The event stream has them all. */
const MAX_ENTRIES = 2000;
const CHUNKS = { agent_message_chunk: "agent", agent_thought_chunk: "thought" };

export function sessions(signal) {
  const start = (agent) => async () => {
    location.hash = `sessions/${(await post(v1`sessions`, { agent: agent.name })).id}`;
  };
  return [
    listing(signal, "Agents", v1`agents`, {
      Agent: (agent) => agent.name,
      Harness: (agent) => agent.harness,
      Model: (agent) => agent.model,
      Session: (agent) => (agent.published ? button(`Start ${agent.name}`, start(agent)) : badge("not published")),
    }),
    listing(signal, "Sessions", v1`sessions`, {
      Session: (found) => link("sessions", found.id),
      Agent: (found) => found.agent ?? "conformance",
      State: (found) => badge(found.state),
      Turns: (found) => found.turns,
      Created: (found) => time(found.created_at),
    }),
  ];
}

// An agent may send any JSON at all, so nothing here assumes a shape.
const words = (content) => (typeof content?.text === "string" ? content.text : "[not text]");
const join = (...parts) => parts.filter((part) => typeof part === "string").join(" ");

function describeUpdate(update) {
  const kind = update?.sessionUpdate;
  if (typeof kind === "string" && Object.hasOwn(CHUNKS, kind)) return [CHUNKS[kind], words(update.content)];
  if (kind === "tool_call" || kind === "tool_call_update") return ["aside", join("Tool:", update.title, update.status)];
  if (kind === "plan" && Array.isArray(update.entries)) {
    return ["aside", update.entries.map((entry) => join("Plan:", entry?.content, entry?.status)).join("\n")];
  }
}

/** Who says it and what, or nothing for an event that the transcript leaves out. */
function describe({ type, data }) {
  if (type === "acp.sent" && data.method === "session/prompt") return ["user", data.params.prompt.map(words).join("\n")];
  if (type === "acp.received" && data?.method === "session/update") return describeUpdate(data.params?.update);
  if (type === "agent.stderr" || type === "agent.noise") return ["aside", data.text];
  if (type === "permission.resolved") return ["aside", `Permission: ${data.option_id ?? "cancelled"}`];
  if (type === "model.error" || type === "tool.unavailable") return ["aside", data.detail];
  if (type === "egress.refused") return ["aside", `Refused a connection to ${data.endpoint}`];
  if (type === "turn.ended") return ["aside", join("Turn ended:", data.stop_reason ?? data.outcome, data.detail)];
  if (type === "session.ended") return ["aside", join("Session ended:", data.detail)];
}

function transcript(signal, id) {
  const box = el("div", { class: "transcript", role: "log", tabindex: 0 });
  follow(v1`sessions/${id}/events`, signal, (events) => grow(box, () => {
    for (const [who, text] of events.map(describe).filter(Boolean)) {
      const continues = Object.values(CHUNKS).includes(who) && box.lastChild?.classList.contains(who);
      if (continues) box.lastChild.append(text);
      else box.append(el("p", { class: `said ${who}` }, text));
    }
    while (box.childNodes.length > MAX_ENTRIES) box.firstChild.remove();
  }));
  return card("Transcript", box);
}

function promptBox(id) {
  const keydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  const text = el("textarea", { "aria-label": "Prompt", placeholder: "Enter sends. Shift+Enter starts a line.", required: "", keydown });
  const submit = async (event) => {
    event.preventDefault();
    await post(v1`sessions/${id}/prompts`, { text: text.value });
    text.value = "";
  };
  const form = el("form", { submit, hidden: "" }, text, el("div", { class: "controls" },
    el("button", { type: "submit" }, "Send"),
    button("Cancel the turn", () => post(v1`sessions/${id}/cancel`)),
    button("Close the session", () => post(v1`sessions/${id}/close`))));
  return form;
}

export function session(signal, id) {
  const form = promptBox(id);
  const answer = (question, { name, option_id }) =>
    button(name, () => post(v1`sessions/${id}/permissions/${question.permission}`, { option_id }));
  const questions = watch(signal, v1`sessions/${id}`, (found) => found.questions.map((question) =>
    card("The agent asks for permission", el("p", { class: "said", role: "status" }, question.title),
      el("div", { class: "controls" }, question.options.map((option) => answer(question, option))))));
  const summary = watch(signal, v1`sessions/${id}`, (found) => {
    form.hidden = found.state === "ended" || Boolean(found.conformance);
    return card(null, facts({
      State: badge(found.state),
      "Waits for": found.waiting_for?.detail,
      Agent: found.agent,
      Model: found.model && `${found.model}: ${found.usage.input_tokens} tokens in, ${found.usage.output_tokens} out`,
      Workspace: button("Download the patch", () => download(v1`sessions/${id}/patch`, `${id}.patch`)),
    }));
  });
  return [summary, transcript(signal, id), questions, form];
}
