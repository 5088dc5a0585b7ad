// A refusal from the API, which words it for a program or a command line, reworded for a person at a page.

const BY_CODE = {
  unknown_token: "This daemon does not know that token. Check that you copied all of it.",
  forbidden: "Your token may not do that. Ask the operator for one that may.",
  queue_full: "Your queue is full. Try again once some of its runs have started.",
  rate_limited: "You have made too many requests. Wait a moment, and try again.",
  session_not_ready: "The agent is still starting. Try again in a moment.",
  turn_in_progress: "The agent is still at work. Wait for it, or stop the turn.",
  already_answered: "Someone has answered that already.",
};
const PHRASES = {
  "Input should be": "must be",
  "String should have": "must have",
  "less than or equal to": "at most",
  "greater than or equal to": "at least",
  "a valid integer": "a whole number",
};

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** `field` is a place in the request, such as `limits.memory_mb` or `label[0]`. */
function sentence({ field, message }, form) {
  if (field === "cursor") return "This page of the list is gone. Open the list again from the menu.";
  const names = field.match(/[a-z_]+/g) ?? [];
  const input = names.map((name) => form?.elements.namedItem(name)).find(Boolean);
  const label = input?.labels[0].firstChild.textContent ?? names.at(-1)?.replaceAll("_", " ");
  const plain = Object.entries(PHRASES).reduce((text, [from, to]) => text.replace(from, to), message);
  return capital(`${label ? `${label}: ` : ""}${field.endsWith("[key]") ? "a key " : ""}${plain.replace(/\.$/, "")}.`);
}

export class Refusal extends Error {
  constructor(status, problem) {
    super();
    Object.assign(this, { status, problem });
    this.word();
  }

  /** With `form`, a bad field is named by its label there. */
  word(form) {
    const { code, detail, errors } = this.problem;
    this.message = BY_CODE[code] ?? (errors?.length ? errors.map((error) => sentence(error, form)).join(" ") : detail);
  }

  /** The same request may succeed later. */
  get passing() {
    return [0, 429, 502, 503, 504].includes(this.status);
  }
}
