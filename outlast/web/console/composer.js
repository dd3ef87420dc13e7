// The message box under a run's conversation.

import { command } from "./api.js";
import { button, sender } from "./commands.js";
import { announce, checkbox, h, setText } from "./dom.js";
import { count } from "./format.js";
import { problemLine } from "./parts.js";

// What was typed and not sent, by run, for a person who looks at another page and comes back.
const drafts = new Map();
const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export function composer(run, onSent) {
  const [problem, queued] = [problemLine(), h("p.hint.clipped")];
  const box = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message" }, drafts.get(run));
  const withdraw = checkbox("Stop the calls that wait for approval, so that the agent reads this first");
  withdraw.element.hidden = true;
  const element = h(
    "div.composer",
    h("div.column", problem.element, queued, withdraw.element, h("div.spread", box, button("Send", "primary", submit))),
  );
  const send = sender(element, problem);
  let [unseen, logged] = [[], new Set()];

  function submit() {
    const message = box.value;
    if (!message.trim()) return box.focus();
    const fields = { message, withdraw_calls: !withdraw.element.hidden && withdraw.input.checked };
    send(fields, async (key) => {
      await command(run, "send", fields, key);
      withdraw.input.checked = false;
      if (box.value.startsWith(message)) box.value = box.value.slice(message.length); // More may have been typed.
      drafts.set(run, box.value);
      unseen.push(key);
      showQueued();
      announce("Message sent.");
      onSent();
    });
  }

  // A message enters the log only when the model is shown it, which may be after a long step.
  function showQueued() {
    unseen = unseen.filter((key) => !logged.has(key));
    setText(
      queued,
      unseen.length ? `${count(unseen.length, "message")} saved, for the agent to read at its next step.` : "",
    );
  }

  box.addEventListener("input", () => drafts.set(run, box.value));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
    event.preventDefault();
    submit();
  });

  return {
    element,
    update({ pending }) {
      withdraw.element.hidden = !pending.some((each) => each.kind === "approval");
      const kind = pending.find((each) => ["question", "review"].includes(each.kind))?.kind;
      box.placeholder =
        { question: "Answer the agent's question", review: "Ask for changes" }[kind] ?? "Message the agent";
    },
    takeEvents(events) {
      for (const event of events)
        for (const each of [event, ...(event.messages ?? [])]) if (each.command) logged.add(each.command);
      showQueued();
    },
  };
}
