// The dialog that starts a run of an agent that a worker serves.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { field, fill, h } from "./dom.js";
import { keepDraft, withDraft } from "./drafts.js";
import { filePicker } from "./file_picker.js";
import { runAddress } from "./parts.js";

export async function openStart() {
  const agent = h("select", { required: true });
  const message = withDraft("start", h("textarea", { required: true, autofocus: true, dir: "auto" }));
  const picker = filePicker(message, (error) => dialog.problem.show(error));
  const id = h("input", { autocapitalize: "off", spellcheck: "false" });
  const intent = () => ({ agent: agent.value, message: message.value, run: id.value.trim() });
  const dialog = openDialog({
    title: "Start a run",
    body: [
      field("Agent", agent),
      field("Message", message),
      h("div.actions", picker.button, picker.chosen),
      field("Run id (optional)", id, "If a run has this id already, the message goes to that run."),
    ],
    confirm: "Start",
    intent: () => [intent(), picker.intent()],
    async submit(key) {
      const { run } = await post("runs", { ...intent(), attachments: await picker.encoded() }, key);
      keepDraft("start", "");
      location.hash = runAddress(run);
    },
  });
  try {
    const names = new Set((await get("agents")).items.map((each) => each.name));
    fill(
      agent,
      [...names].map((name) => h("option", name)),
    );
    if (!names.size) throw new Error("No worker serves an agent at the moment, so there is nothing to start.");
  } catch (error) {
    dialog.problem.show(error);
    dialog.go.disabled = true;
  }
}
