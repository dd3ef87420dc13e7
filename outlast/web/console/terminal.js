// A program's output with its colours. Anser reads the codes, and the style sheet keeps each colour legible.

import { h } from "./dom.js";
import Anser from "./vendor/anser.js";
import { readable } from "./visible.js";

// Moving the cursor, erasing and choosing a character set mean nothing here.
const NOT_A_COLOUR = /\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\(B/g;
const STYLES = ["bold", "italic", "underline", "strikethrough"];

export function coloured(text) {
  const pieces = Anser.ansiToJson(text.replace(NOT_A_COLOUR, ""), { remove_empty: true, hyperlinks: true });
  return pieces.map(({ content, fg, bg, decorations }) => {
    const styles = decorations.filter((each) => STYLES.includes(each));
    if (!fg && !bg && !styles.length) return readable(content);
    const span = h(
      ["span", "ansi", ...styles, fg && "ink", bg && "paper"].filter(Boolean).join("."),
      readable(content),
    );
    if (fg) span.style.setProperty("--ink", `rgb(${fg})`);
    if (bg) span.style.setProperty("--paper", `rgb(${bg})`);
    return span;
  });
}
