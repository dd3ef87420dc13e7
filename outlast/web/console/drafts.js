// What a person has typed and not sent. It outlasts a visit to another page and a reload, but not signing out.

import { parse } from "./json.js";
import { removeAll, stored } from "./storage.js";

// A browser stores about 5 MB for a site, and one value must not crowd out the others.
const MAX_STORED_CHARS = 1_000_000;
const drafts = new Map();
const files = new Map(); // A file cannot be stored, so a reload loses these.

export const draft = (name) => drafts.get(name) ?? parse(stored("sessionStorage", `draft ${name}`) ?? "null");

export function keepDraft(name, value) {
  if (value) drafts.set(name, value);
  else drafts.delete(name);
  const text = value ? JSON.stringify(value) : "";
  stored("sessionStorage", `draft ${name}`, text.length > MAX_STORED_CHARS ? "" : text);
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
  drafts.clear();
  removeAll("sessionStorage", "draft ");
}
