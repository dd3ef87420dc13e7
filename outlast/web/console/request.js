// One thing that waits for a person: all that is needed to decide it, and the buttons.

import { command } from "./api.js";
import { button, sender } from "./commands.js";
import { openDialog } from "./dialog.js";
import { checkbox, field, fill, h, newId, setText } from "./dom.js";
import { ago, moment, oneLine, sentence, until } from "./format.js";
import { icon } from "./icons.js";
import { facts, howToServe, problemLine, runLink } from "./parts.js";
import { proposal } from "./proposal.js";
import { session } from "./session.js";
import { readable, spelt } from "./visible.js";
import { HEALTH, LIMITS } from "./wording.js";
import { callLabel, reasonOf, withoutSetting } from "./words.js";

const CONFIRMED = "The call took effect, as a person confirmed.";
const ARMING_MS = 600;
const WHEN_SETTLED =
  "Check with the system that it acts on, then say what you found. Nothing is repeated unless you ask.";

const prose = (text) => text && h("p.prose", { dir: "auto" }, readable(text));
const unread = ({ by, text }) =>
  h("div.notice.warn.unread", h("strong", `${readable(by)} has since written, and the agent has not read:`), prose(text));
const toolName = (pending) => h("code", spelt(pending.tool ?? ""));

// A choice is its label, its style, what is said afterwards, and a function from the note to the command.
const KINDS = {
  approval: {
    look: ["shield", "warn"],
    title: (pending) => ["Allow ", toolName(pending), "?"],
    body: (pending) => [prose(pending.detail), proposal(pending), pending.messages?.map(unread)],
    note: "Add a reason (optional)",
    choices: [
      ["Approve", "primary", "Approved", ({ call }, why, always) => ["approve", { call, why, always }]],
      ["Deny", "danger", "Denied", ({ call }, why) => ["deny", { call, why }]],
    ],
  },
  uncertain: {
    look: ["warning", "bad"],
    title: (pending) => ["Did ", toolName(pending), " take effect?"],
    body: (pending) => [
      h("p", `It was started, but ${reasonOf(pending.reason)} before it reported back. ${WHEN_SETTLED}`),
      proposal(pending),
      facts([
        ["Started", pending.dispatched_at && `${moment(pending.dispatched_at)}, on ${pending.worker}`],
        ["Error", readable(pending.detail ?? "")],
        ["Last progress", readable(pending.progress ?? "")],
        [
          "Last output",
          pending.output && h("pre", readable(pending.output.trimEnd().split("\n").slice(-20).join("\n"))),
        ],
      ]),
    ],
    note: "What you found (optional)",
    choices: [
      [
        "It took effect",
        "",
        "Settled as done",
        ({ call, step }, why) => [
          "resolve",
          { call, step, outcome: "done", why, result: why && `${CONFIRMED} ${why}` },
        ],
      ],
      [
        "It did not",
        "",
        "Settled as failed",
        ({ call, step }, why) => ["resolve", { call, step, outcome: "failed", why }],
      ],
      [
        "Run it again",
        "danger",
        "Sent again",
        ({ call, step }, why) => ["resolve", { call, step, outcome: "retry", why }],
      ],
    ],
  },
  question: {
    look: ["question", "info"],
    title: () => "The agent has a question",
    body: (pending) => prose(pending.detail),
    note: "Your answer",
    needsNote: "Send answer",
    choices: [
      ["Send answer", "primary", "Answered", ({ call }, message) => ["send", { call, message }]],
      ["Decline", "", "Declined", ({ call }, why) => ["deny", { call, why }]],
    ],
  },
  review: {
    look: ["eye", "info"],
    title: () => "Review this before the agent goes on",
    body: (pending) => [prose(pending.detail), pending.preview && h("div.block", prose(pending.preview))],
    note: "What should change?",
    needsNote: "Ask for changes",
    choices: [
      ["Approve", "primary", "Approved", ({ call }, why) => ["approve", { call, why }]],
      ["Ask for changes", "", "Changes asked for", ({ call }, why) => ["deny", { call, why }]],
    ],
  },
  limit: {
    look: ["gauge", "warn"],
    title: (pending) => `The run has reached its limit on ${LIMITS[pending.reason] ?? "work"}`,
    body: (pending) => [
      prose(withoutSetting(pending.detail)),
      h("p.muted", "Raising the limit gives it as much again as it began with."),
    ],
    note: "Add a reason (optional)",
    choices: [
      ["Raise the limit", "primary", "Limit raised", ({ call }, why) => ["extend", { call, why }]],
      ["Cancel the run", "danger", "Cancelled", (_, why) => ["cancel", { why }]],
    ],
  },
};

/** A whole number too large for JavaScript would be changed on its way, with nobody meaning to. */
function editedArguments(text) {
  try {
    return JSON.parse(text, (_, value) => {
      if (Number.isInteger(value) && !Number.isSafeInteger(value))
        throw new Error("A number is too large to edit here. Use `outlast approve --arguments`");
      return value;
    });
  } catch (error) {
    throw new Error(`The arguments cannot be read. ${error.message}.`);
  }
}

/** Covers all that is shown, so a request that changes is a new card, and nobody approves what they have not seen. */
export const requestKey = (status, pending) => JSON.stringify([status.run, pending]);

export function requestCard(status, pending, { showsRun, isSudden, onAnswered }) {
  const kind = KINDS[pending.kind];
  const [iconName, tone] = kind.look;
  const [problem, since, outcome] = [problemLine(), h("span.since"), h("p.outcome")];
  const heading = h("h2", { id: newId() }, kind.title(pending));
  const origin = h(
    "p.origin",
    showsRun && h("span", status.agent, " · ", runLink(status.run)),
    pending.child && h("span.tag", "from a sub-agent"),
  );
  const note = h("textarea", { rows: 1, dir: "auto", placeholder: kind.note, "aria-label": kind.note });
  const always = checkbox(`Do not ask again about ${spelt(pending.tool ?? "")} in this run`);
  const buttons = kind.choices.map((choice) => button(choice[0], choice[1], () => choose(choice)));
  if (pending.kind === "approval" && !pending.cannot_edit) buttons.push(button("Edit…", "", edit));
  const controls = h("div.controls", note, h("div.actions", buttons), pending.kind === "approval" && !pending.once_only && always.element);
  const body = h("div.request-body", kind.body(pending), pending.deadline && h("p.muted", `This waits ${until(pending.deadline)}.`));
  const element = h(
    `article.card.request.${tone}`,
    { "aria-labelledby": heading.id, tabindex: -1 },
    h("header", h("div.request-icon", icon(iconName)), h("div", heading, origin), showsRun && since),
    body,
    h(
      "footer",
      session.readOnly ? h("p.muted", "Your token is read-only, so you cannot answer this.") : controls,
      problem.element,
    ),
    outcome,
  );
  const send = sender(controls, problem);
  const card = { element, update, close, answeredAt: null, hasDraft: () => !card.answeredAt && note.value !== "" };

  // A card that arrives by itself may land under a click that was meant for another, as a browser's own prompts may.
  if (isSudden) {
    const enable = (isOn) => buttons.forEach((each) => (each.disabled = !isOn));
    enable(false);
    setTimeout(() => enable(!element.matches(".closed")), ARMING_MS);
  }

  function choose([label, , past, commandFor]) {
    if (card.answeredAt) return;
    const text = note.value.trim();
    if (label === kind.needsNote && !text) {
      problem.show(
        new Error(pending.kind === "question" ? "Type your answer first." : "Say what should change first."),
      );
      return note.focus();
    }
    // By its id, an answer is refused if the call has been asked about again.
    const [name, fields] = commandFor({ ...pending, call: pending.id || pending.call }, text, always.input.checked);
    send([name, fields], async (key) => {
      const { health } = await command(status.run, name, fields, key);
      const isCall = pending.tool && pending.kind !== "question";
      const said = `${past}: ${spelt(isCall ? callLabel(pending) : oneLine(withoutSetting(pending.detail)))}`;
      const delay = health.word === HEALTH.NO_WORKER ? "It is saved, and takes effect when a worker is started." : "";
      card.answeredAt = performance.now();
      fill(outcome, icon("check"), h("span", said, delay && h("strong", delay, howToServe(health))));
      if (element.contains(document.activeElement)) element.focus({ preventScroll: true });
      element.classList.add("answered");
      onAnswered(`${sentence(said)} ${delay}`);
    });
  }

  function edit() {
    const box = h("textarea.json", { autofocus: true, spellcheck: "false" }, JSON.stringify(pending.arguments, null, 2));
    openDialog({
      title: `Change the call of ${spelt(pending.tool)}`,
      body: [h("p", "It runs with these arguments, and the agent is told."), field("Arguments, as JSON", box)],
      confirm: "Approve with changes",
      intent: () => box.value,
      async submit(key) {
        const fields = { call: pending.id || pending.call, why: note.value.trim(), arguments: editedArguments(box.value) };
        await command(status.run, "approve", fields, key);
        onAnswered("Approved with changes.");
      },
    });
  }

  /** The request was still open at `askedAt`. A saved answer hides its request, so one from before was refused. */
  function update(askedAt) {
    setText(since, ago(pending.dispatched_at ?? status.updated_at));
    if (!card.answeredAt || askedAt < card.answeredAt) return;
    card.answeredAt = null;
    element.classList.remove("answered");
    fill(outcome);
    problem.show(new Error("The run did not take that answer. Its conversation says why."));
  }

  function close() {
    // While a command is on its way, it may be what has closed the request.
    if (card.answeredAt || controls.hasAttribute("aria-busy") || element.matches(".closed")) return;
    element.classList.add("closed");
    if (buttons.includes(document.activeElement)) element.focus({ preventScroll: true });
    for (const each of buttons) each.disabled = true;
    problem.show(null);
    fill(origin, h("strong", "This no longer waits for an answer."));
  }

  return card;
}
