// Sessions: the list, and one with its conversation, its changes and its inside.

import { beginning, download, post, remove, v1 } from "../api.js";
import { Button, Field, Filters, Form, List, Views, useRights, wordsOf } from "../controls.js";
import { useEvents, useLoaded } from "../data.js";
import { Files } from "../files.js";
import { html, useLayoutEffect, useRef } from "../html.js";
import { Card, Growing, Loaded, badge, diff, dim, facts, labels, link, loaded, openedBy, time } from "../parts.js";
import { address, go } from "../place.js";
import { Terminal } from "../terminal.js";
import { addEvent, emptyTranscript, entry, request, title } from "../transcript.js";

const DIFF_CHARACTERS = 500_000;
const BINARY = /(?<=\n)GIT binary patch\n.*?(?=\ndiff --git |$)/gs;
const MEMORY = { restored: "The agent remembers it.", lost: "The files came back, but the agent's memory did not." };
const RESUMED = "A later session goes on from this one. Another would start without that one's work.";

const state = (session) => badge(session.end?.reason ?? (session.questions.length ? "waits_for_an_answer" : session.state));
const open = (body) => async () => go(address("sessions", (await post(v1`sessions`, body)).id));

export function Sessions({ query }) {
  const { write } = useRights();
  const agents = {
    Agent: (agent) => agent.name,
    Harness: (agent) => agent.harness,
    Model: (agent) => agent.model,
    Session: (agent) => (!agent.published ? badge("not published") : write && html`
      <${Button} action=${open({ agent: agent.name })}>Start ${agent.name}<//>`),
  };
  const sessions = {
    Session: (session) => link("sessions", session.id),
    Agent: (session) => session.agent ?? "conformance",
    State: state,
    Turns: (session) => session.turns,
    Labels: (session) => labels(session.labels),
    "Opened by": openedBy,
    Created: (session) => time(session.created_at),
  };
  return html`
    <${List} title="Agents" name="agents" path=${v1`agents`} columns=${agents} empty="There is none. Make one with pinfold agent create." />
    <${Filters} fields=${{ label: { label: "Labels", hint: "Labels, as KEY=VALUE" } }} />
    <${List} title="Sessions" path=${v1`sessions`} filters=${{ label: wordsOf(query.label) }} columns=${sessions} />`;
}

function Question({ at, question, call, mayAnswer }) {
  const buttons = useRef();
  useLayoutEffect(() => void buttons.current.scrollIntoView({ block: "nearest" }), []);
  const answer = ({ name, option_id }) => html`
    <${Button} action=${() => post(`${at}/permissions/${question.permission}`, { option_id })}>${name}<//>`;
  return html`
    <${Card} title="The agent asks for permission">
      <div class="request"><p class="said" role="status">${title(call) || question.title}</p>${request(call)}</div>
      <div class="controls" ref=${buttons}>${mayAnswer && question.options.map(answer)}</div>
    <//>`;
}

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (event.target.value.trim()) event.target.form.requestSubmit();
}

/** `draft` holds the prompt that is being written, while the user looks at another view. */
function Conversation({ at, session, mayAct, draft }) {
  const transcript = useEvents(`${at}/events`, emptyTranscript, addEvent);
  const { entries, requests } = transcript.value;
  // A request is offered only once its content is there to be read.
  const questions = session.questions.filter(({ permission }) => requests.has(permission));
  const prompt = useRef();
  useLayoutEffect(() => {
    const field = prompt.current?.elements.text;
    if (!field) return;
    field.value = draft.current;
    return () => (draft.current = field.value);
  }, [mayAct]);
  const stop = session.state === "busy" && html`<${Button} action=${() => post(`${at}/cancel`)}>Stop the turn<//>`;
  return html`
    <${Card} title="Transcript">
      ${loaded(transcript, () => html`<${Growing} as="div" class="transcript">${entries.map(entry)}<//>`)}
    <//>
    ${questions.map((question) => html`
      <${Question} key=${question.permission} at=${at} question=${question} call=${requests.get(question.permission)} mayAnswer=${mayAct} />`)}
    ${mayAct && html`
      <${Form} key="prompt" formRef=${prompt} action=${({ text }) => post(`${at}/prompts`, { text })} submit="Send" beside=${stop}>
        <${Field} label="Prompt" name="text" as="textarea" placeholder="Enter sends. Shift+Enter starts a line." onKeyDown=${sendOnEnter} />
      <//>`}`;
}

const linesOf = (patch) => patch.replace(BINARY, "It is not text.").trimEnd().split("\n");

function Changes({ at, session }) {
  const version = `${session.turns} ${session.state}`;
  const patch = useLoaded(version, (signal) => beginning(`${at}/patch`, DIFF_CHARACTERS, signal), { once: true });
  const draw = ({ text, cut }) => (text ? [diff(linesOf(text)), cut && dim("Only its start is shown.")] : dim("Nothing has changed."));
  return html`
    <${Card} title="Changes">
      ${loaded(patch, draw)}
      <div class="controls">
        <${Button} action=${() => download(`${at}/patch`, `${session.id}.patch`)}>Download the patch<//>
        <${Button} action=${() => download(`${at}/workspace`, `${session.id}.tar`)}>Download the workspace<//>
      </div>
    <//>`;
}

export function Session({ id }) {
  const [{ write }, at, draft] = [useRights(), v1`sessions/${id}`, useRef("")];
  const draw = (session) => {
    const [mine, ended, { usage }] = [write && !session.conformance, session.state === "ended", session];
    const inside = mine && ["idle", "busy"].includes(session.state);
    const views = {
      Conversation: () => html`<${Conversation} at=${at} session=${session} mayAct=${mine && !ended} draft=${draft} />`,
      Changes: !session.conformance && (() => html`<${Changes} at=${at} session=${session} />`),
      Terminal: inside && (() => html`<${Terminal} at=${at} />`),
      Files: inside && (() => html`<${Files} at=${at} />`),
    };
    return html`
      <${Card}>
        ${facts({
          State: state(session),
          Reason: (session.end ?? session.waiting_for)?.detail,
          Agent: session.agent,
          Model: session.model && `${session.model}: ${usage.input_tokens} tokens in, ${usage.output_tokens} out`,
          Labels: labels(session.labels),
          "Opened by": openedBy(session),
          Resumes: session.resumed_from && html`${link("sessions", session.resumed_from)} ${MEMORY[session.memory]}`,
          "Goes on in": link("sessions", session.resumed_by),
        })}
        ${mine && html`
          <div class="controls">
            ${!ended && html`<${Button} key="close" action=${() => post(`${at}/close`)}>Close the session<//>`}
            ${ended && html`<${Button} key="resume" warning=${session.resumed_by && RESUMED} action=${open({ resume: id })}>Resume<//>`}
            ${ended && html`
              <${Button} key="delete" warning="Its log and files go too." action=${async () => (await remove(at), go("#sessions"))}>Delete<//>`}
          </div>`}
      <//>
      <${Views} views=${views} />`;
  };
  return html`<${Loaded} path=${at}>${draw}<//>`;
}
