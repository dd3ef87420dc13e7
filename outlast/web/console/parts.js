// Small pieces that several pages show.

import { h, setText } from "./dom.js";
import { capital } from "./format.js";
import { icon } from "./icons.js";
import { readable } from "./visible.js";
import { ADVICE, HEALTH } from "./wording.js";
import { toneOf } from "./words.js";

export const runAddress = (run) => `#/runs/${encodeURIComponent(run)}`;
export const runLink = (run, text = run) => h("a", { href: runAddress(run) }, text);

export function healthPill() {
  const element = h("span.pill");
  return {
    element,
    update({ health }) {
      element.className = `pill ${toneOf(health)}`;
      setText(element, capital(health.word));
    },
  };
}

export function emptyState(iconName, title, ...text) {
  return h("div.empty", h("div.empty-icon", icon(iconName)), h("h2", title), h("p", text));
}

export const loading = () => h("p.loading", icon("busy"), "Loading…");

/** A place for an error. It takes no room while it is empty. */
export function problemLine() {
  const element = h("p.notice.bad", { role: "alert" });
  return { element, show: (error) => setText(element, error?.message ?? "") };
}

export const prose = (text) => text && h("p.prose", { dir: "auto" }, readable(text));

/** The advice for a health that is wrong, and the command to type. */
export function whatToDo({ word, fix }) {
  const isUnserved = [HEALTH.DEAD, HEALTH.NO_WORKER].includes(word);
  return [ADVICE[word], fix && [isUnserved ? " To serve it: " : " In a terminal: ", h("code", fix)]];
}

export function facts(pairs) {
  const rows = pairs.filter(([, value]) => value).map(([name, value]) => h("div", h("dt", name), h("dd", value)));
  return h("dl.facts", rows);
}
