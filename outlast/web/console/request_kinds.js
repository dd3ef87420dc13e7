// Each kind of request: what its card shows, and the commands that answer it.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { facts, prose } from "./parts.js";
import { proposal } from "./proposal.js";
import { RECEIPT } from "./receipts.js";
import { coloured } from "./terminal.js";
import { readable, spelt } from "./visible.js";
import { LIMITS } from "./wording.js";
import { reasonOf, withoutSetting } from "./words.js";

const CONFIRMED = "The call took effect, as a person confirmed.";
const WHEN_SETTLED =
  "Check with the system that it acts on, then say what you found. Nothing is repeated unless you ask.";

const unread = ({ by, text }) =>
  h(
    "div.notice.warn.unread",
    h("strong", `${readable(by)} has since written, and the agent has not read:`),
    prose(text),
  );
const toolName = (pending) => h("code", spelt(pending.tool ?? ""));

// A choice is its label, its style, and a function from the note to the command.
export const KINDS = {
  receipt: RECEIPT,
  approval: {
    look: ["shield", "warn"],
    title: (pending) => ["Allow ", toolName(pending), "?"],
    body: (pending) => [prose(pending.detail), proposal(pending), pending.messages?.map(unread)],
    note: "Add a reason (optional)",
    hint: "The agent is told this only if you deny. If you approve, it goes into the log alone.",
    choices: [
      ["Approve", "primary", ({ call }, why, { always }) => ["approve", { call, why, always }]],
      ["Deny", "danger", ({ call }, why) => ["deny", { call, why }]],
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
          pending.output && h("pre", coloured(pending.output.trimEnd().split("\n").slice(-20).join("\n"))),
        ],
      ]),
    ],
    note: "What you found (optional)",
    hint: "The agent is told this, unless you run the call again.",
    choices: [
      [
        "It took effect",
        "",
        ({ call, step }, why) => [
          "resolve",
          { call, step, outcome: "done", why, result: why && `${CONFIRMED} ${why}` },
        ],
      ],
      ["It did not", "", ({ call, step }, why) => ["resolve", { call, step, outcome: "failed", why }]],
      ["Run it again", "danger", ({ call, step }, why) => ["resolve", { call, step, outcome: "retry", why }]],
    ],
  },
  question: {
    look: ["question", "info"],
    title: () => "The agent has a question",
    body: (pending) => prose(pending.detail),
    note: "Your answer",
    needsNote: "Send answer",
    choices: [
      ["Send answer", "primary", ({ call }, message) => ["send", { call, message }]],
      ["Decline", "", ({ call }, why) => ["deny", { call, why }]],
    ],
  },
  review: {
    look: ["eye", "info"],
    title: () => "Review this before the agent goes on",
    body: (pending) => [prose(pending.detail), pending.preview && h("div.block", prose(pending.preview))],
    note: "What should change?",
    hint: "The agent is told this only if you ask for changes.",
    needsNote: "Ask for changes",
    choices: [
      ["Approve", "primary", ({ call }, why) => ["approve", { call, why }]],
      ["Ask for changes", "", ({ call }, why) => ["deny", { call, why }]],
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
    hint: "This goes into the log. The agent is not told.",
    choices: [
      ["Raise the limit", "primary", ({ call }, why) => ["extend", { call, why }]],
      ["Cancel the run", "danger", ({ call }, why) => ["cancel", { call, why }]],
    ],
  },
};
