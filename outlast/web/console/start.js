// The dialog that starts a run of an agent that a worker serves.

import { get, post } from "./api.js";
import { openDialog } from "./dialog.js";
import { field, fill, h } from "./dom.js";
import { runAddress } from "./parts.js";

export async function openStart() {
  const agent = h("select", { required: true });
  const message = h("textarea", { required: true, autofocus: true, dir: "auto" });
  const id = h("input", { autocapitalize: "off", spellcheck: "false" });
  const intent = () => ({ agent: agent.value, message: message.value, run: id.value.trim() });
  const dialog = openDialog({
    title: "Start a run",
    body: [
      field("Agent", agent),
      field("Message", message),
      field("Run id (optional)", id, "If a run has this id already, the message goes to that run."),
    ],
    confirm: "Start",
    intent,
    async submit(key) {
      location.hash = runAddress((await post("runs", intent(), key)).run);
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
