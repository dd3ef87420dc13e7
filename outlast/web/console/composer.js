// The message box under a run's conversation.

import { command } from "./api.js";
import { button, sender } from "./commands.js";
import { announce, checkbox, h } from "./dom.js";
import { keepDraft, unsentFiles, withDraft } from "./drafts.js";
import { filePicker } from "./file_picker.js";
import { problemLine } from "./parts.js";

const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export function composer(run, onSent) {
  const [problem, draftKey, files] = [problemLine(), `message ${run}`, unsentFiles(run)];
  const box = withDraft(draftKey, h("textarea", { rows: 1, dir: "auto", "aria-label": "Message" }));
  const picker = filePicker(box, problem.show, files);
  const withdraw = checkbox("Stop the calls that wait for approval, so that the agent reads this first");
  withdraw.element.hidden = true;
  const line = h("div.spread", picker.button, box, button("Send", "primary", submit));
  const element = h("div.composer", h("div.column", problem.element, withdraw.element, picker.chosen, line));
  const send = sender(element, problem);

  function submit() {
    const [message, attached] = [box.value, [...files]];
    if (!message.trim() && !attached.length) return box.focus();
    const fields = { message, withdraw_calls: !withdraw.element.hidden && withdraw.input.checked };
    send([fields, picker.intent()], async (key) => {
      await command(run, "send", { ...fields, attachments: await picker.encoded() }, key);
      withdraw.input.checked = false;
      if (box.value.startsWith(message)) box.value = box.value.slice(message.length); // More may have been typed.
      keepDraft(draftKey, box.value);
      picker.remove(attached);
      announce("The message is saved.");
      onSent();
    });
  }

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
  };
}
