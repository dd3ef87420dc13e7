// The buttons that pause, resume, interrupt and cancel a run.

import { command } from "./api.js";
import { button, sender } from "./commands.js";
import { openDialog } from "./dialog.js";
import { announce, field, h, setText } from "./dom.js";
import { steady, unsettle } from "./steady.js";
import { HEALTH } from "./wording.js";
import { ENDED } from "./words.js";

const STOPS = {
  interrupt: {
    title: "Interrupt this turn?",
    text: "The agent stops now and keeps what it has so far. A message that is already queued starts the next turn.",
    confirm: "Interrupt the turn",
  },
  cancel: {
    title: "Cancel this run?",
    text: "The agent stops now, and queued messages are dropped. What it has already done is not undone.",
    confirm: "Cancel the run",
  },
};

export function steering(run, problem, onSent) {
  let toggles = "pause";
  const toggle = steady(button("Pause", "", () => send(toggles, (key) => issue(toggles, {}, key))));
  const buttons = [
    toggle,
    button("Interrupt", "", () => confirm("interrupt")),
    button("Cancel run", "danger", () => confirm("cancel")),
  ];
  const element = h("div.actions.steering", { role: "group", "aria-label": "Steer the run", tabindex: -1 }, buttons);
  const send = sender(element, problem);

  async function issue(name, fields, key) {
    await command(run, name, fields, key);
    announce(`The command to ${name} is saved.`);
    onSent();
  }

  function confirm(name) {
    const [{ title, text, confirm }, why] = [STOPS[name], h("input", { autofocus: true })];
    const intent = () => ({ why: why.value.trim() });
    const body = [h("p", text), field("Reason (optional)", why)];
    openDialog({ title, body, confirm, dismiss: "Go back", intent, submit: (key) => issue(name, intent(), key) });
  }

  return {
    element,
    /** A run that is asked to pause reads as running until its steps have ended, so the log says that it was. */
    update({ state, health }, isPausing) {
      const isParked = health.word === HEALTH.NO_WORKFLOW;
      const was = toggles;
      toggles = state === "paused" || isPausing || isParked ? "resume" : "pause";
      if (toggles !== was) unsettle(toggle);
      setText(toggle, toggles === "resume" ? "Resume" : "Pause");
      const hasEnded = ENDED.includes(state);
      if (hasEnded && buttons.includes(document.activeElement)) element.focus();
      for (const each of buttons) each.hidden = hasEnded;
    },
  };
}
