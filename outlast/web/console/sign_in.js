// The pages for a person who has no token yet, or has not said who they are.

import { get } from "./api.js";
import { button, sender } from "./commands.js";
import { checkbox, field, fill, h } from "./dom.js";
import { problemLine } from "./parts.js";
import { session } from "./session.js";

const REFUSED = "That token is not accepted. Check that all of it was copied.";
const STAY = "Stay signed in on this device";

export const nameField = (input) => field("Your name", input, "It is recorded beside what you decide.");
export const nameInput = (attributes) =>
  h("input", { value: session.name, autocomplete: "name", maxlength: 100, ...attributes });

export function givenName(input) {
  if (!input.value.trim()) throw new Error("Type your name first.");
  return input.value;
}

function formPage(title, controls, buttons, submit) {
  const problem = problemLine();
  const logo = h("img", { src: "console/logo.svg", alt: "", width: 36, height: 36 });
  const form = h("form.card.stack", logo, h("h1", title), controls, problem.element, buttons);
  const send = sender(form, problem);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send("", submit);
  });
  document.title = "Sign in · Outlast";
  fill(document.body, h("main.sign-in", form));
  form.querySelector("input").focus();
  return problem;
}

export function signInPage(why, onSignedIn) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const [name, stay] = [nameInput(), checkbox(STAY)];
  const controls = [field("Access token", token, "Whoever runs this server can give you one."), nameField(name)];
  const problem = formPage(
    "Sign in to Outlast",
    [controls, stay.element],
    h("button.button.primary", "Sign in"),
    submit,
  );
  problem.show({ message: why });

  async function submit() {
    const given = token.value.trim();
    if (!/^[!-~]+$/.test(given)) throw new Error(REFUSED); // It could not be put in a header.
    await get("me", {}, { token: given }).catch((error) => {
      throw error.status === 401 ? new Error(REFUSED) : error;
    });
    session.begin(given, name.value, stay.input.checked);
    onSignedIn();
  }
}

export function namePage(onNamed, signOut) {
  const [name, stay] = [nameInput(), checkbox(STAY)];
  stay.input.checked = session.onDevice;
  const buttons = [h("button.button.primary", "Continue"), button("Sign out", "quiet", signOut)];
  formPage("Who is signing in?", [nameField(name), stay.element], buttons, async () => {
    session.begin(session.token, givenName(name), stay.input.checked);
    onNamed();
  });
}
