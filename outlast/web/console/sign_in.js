// The page for a person who has no token yet.

import { get } from "./api.js";
import { sender } from "./commands.js";
import { checkbox, field, fill, h } from "./dom.js";
import { problemLine } from "./parts.js";
import { session } from "./session.js";

const REFUSED = "That token is not accepted. Check that all of it was copied.";

export const nameField = (input) => field("Your name", input, "It is recorded beside what you decide.");
export const nameInput = (attributes) =>
  h("input", { value: session.name, autocomplete: "name", maxlength: 100, ...attributes });

export function signInPage(why, onSignedIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const [name, stay, problem] = [nameInput(), checkbox("Stay signed in on this device"), problemLine()];
  const form = h(
    "form.card.stack",
    h("img", { src: "console/logo.svg", alt: "", width: 36, height: 36 }),
    h("h1", "Sign in to Outlast"),
    field("Access token", token, "Whoever runs this server can give you one."),
    nameField(name),
    stay.element,
    problem.element,
    h("button.button.primary", "Sign in"),
  );
  const send = sender(form, problem);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send("", async () => {
      const given = token.value.trim();
      if (!/^[!-~]+$/.test(given)) throw new Error(REFUSED); // It could not be put in a header.
      await get("me", {}, { token: given }).catch((error) => {
        throw error.status === 401 ? new Error(REFUSED) : error;
      });
      session.keepToken(given, { onDevice: stay.input.checked });
      session.keepName(name.value);
      onSignedIn();
    });
  });
  document.title = "Sign in · Outlast";
  fill(document.body, h("main.sign-in", form));
  problem.show({ message: why });
  token.focus();
}
