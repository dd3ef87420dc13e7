// A modal form. The browser keeps the focus inside it, closes it on Escape, and gives the focus back.

import { button, sender } from "./commands.js";
import { h, newId } from "./dom.js";
import { problemLine } from "./parts.js";

/** `submit(key)` does the work, and the dialog closes when it succeeds. `intent()` is what the person has entered. */
export function openDialog({
  title,
  body,
  confirm,
  style = "primary",
  dismiss = "Cancel",
  intent = () => "",
  submit,
  isWide,
}) {
  const [heading, problem] = [h("h2", { id: newId(), tabindex: -1 }, title), problemLine()];
  const go = h(`button.button.${style}`, { onclick: (event) => event.detail > 1 && event.preventDefault() }, confirm);
  const actions = h(
    "div.actions",
    button(dismiss, "", () => dialog.close()),
    submit && go,
  );
  const closing = new AbortController();
  const form = h("form", heading, body, problem.element, actions);
  const dialog = h(
    isWide ? "dialog.wide" : "dialog",
    { "aria-labelledby": heading.id, onclose: () => (closing.abort(), dialog.remove()) },
    form,
  );
  const send = sender(form, problem);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (submit) send(intent(), (key) => submit(key).then(() => dialog.close()));
  });
  document.body.appendChild(dialog).showModal();
  if (!form.querySelector("[autofocus]")) heading.focus();
  return { go, problem, signal: closing.signal, close: () => dialog.close() };
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
