// What a person has typed and not sent. It outlasts a visit to another page and a reload, but not signing out.

import { parse } from "./json.js";
import { stored } from "./storage.js";

let drafts = parse(stored("sessionStorage", "drafts") ?? "{}");
const files = new Map(); // A file cannot be stored, so a reload loses these.

export const draft = (name) => (Object.hasOwn(drafts, name) ? drafts[name] : undefined);

export function keepDraft(name, value) {
  if (value) drafts[name] = value;
  else delete drafts[name];
  stored("sessionStorage", "drafts", Object.keys(drafts).length ? JSON.stringify(drafts) : "");
}

/** Fills a text field from its draft, and keeps what is typed into it. */
export function withDraft(name, control) {
  control.value = draft(name) ?? control.value;
  control.addEventListener("input", () => keepDraft(name, control.value));
  return control;
}

export function unsentFiles(run) {
  if (!files.has(run)) files.set(run, []);
  return files.get(run);
}

export function forgetDrafts() {
  files.clear();
  drafts = {};
  stored("sessionStorage", "drafts", "");
}
