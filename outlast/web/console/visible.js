// Characters that draw nothing, or reorder what is around them, are spelt out: what is read must be what runs.

import { h } from "./dom.js";

// Controls, format characters, odd spaces and fillers. Tabs, newlines and the plain space stay.
const UNSEEN = /[^\P{C}\t\n]|[^\P{Z} ]|[\p{Default_Ignorable_Code_Point}\u2800]/gu;
// Prose needs joiners and its other marks for emoji and for many scripts.
const STEERING = /[^\P{Cc}\t\n\r]|[\u202a-\u202e\u2066-\u2069]/gu;
const MAX_MARKED = 500;

const code = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
const bracketed = (character) => `‹${code(character)}›`;

/** Nodes for text that is to be approved. Past a number of marks, the rest are spelt out without a highlight. */
export function exactly(text) {
  const nodes = [];
  let from = 0;
  for (const found of text.matchAll(UNSEEN)) {
    if (nodes.length >= 2 * MAX_MARKED) break;
    nodes.push(
      text.slice(from, found.index),
      h("mark.hidden-character", { title: "A hidden character" }, code(found[0])),
    );
    from = found.index + found[0].length;
  }
  return [...nodes, spelt(text.slice(from))];
}

/** The same as a string, for labels. */
export const spelt = (text) => text.replace(UNSEEN, bracketed);

/** For prose and tool output. */
export const readable = (text) => text.replace(STEERING, bracketed);
