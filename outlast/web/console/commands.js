// Sending a command exactly once, however the button is pressed and whatever the network does.

import { h } from "./dom.js";

const newKey = () => [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(16)).join("-");

/**
 * Returns `send(intent, work)`, which calls `work(key)` unless an earlier one is still under way.
 * After a failure the same intent gets the same idempotency key, since the first try may have landed.
 */
export function sender(container, problem) {
  let [isBusy, lastIntent, key] = [false, null, ""];
  return async (intent, work) => {
    if (isBusy) return;
    if (JSON.stringify(intent) !== lastIntent) [lastIntent, key] = [JSON.stringify(intent), newKey()];
    isBusy = true;
    container.setAttribute("aria-busy", "true"); // Disabling the button would drop the keyboard's focus.
    problem.show(null);
    try {
      await work(key);
      lastIntent = null;
    } catch (error) {
      problem.show(error);
    } finally {
      isBusy = false;
      container.removeAttribute("aria-busy");
    }
  };
}

/** By the second click of a double click, or a held key's repeat, another button may have taken this one's place. */
export function button(label, style, act, attributes = {}) {
  const onclick = (event) => event.detail <= 1 && act();
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  return h(`button.button${style && `.${style}`}`, { type: "button", onclick, onkeydown, ...attributes }, label);
}
