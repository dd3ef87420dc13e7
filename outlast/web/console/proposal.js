// What a call would do: its command, its arguments or its diff. Nothing is clipped, since the end matters too.

import { h } from "./dom.js";
import { exactly } from "./visible.js";
import { asText } from "./words.js";

const DIFF_LINES = { "+": "ins", "-": "del" };
const BUILT_IN_HEADER = /^--- (a\/.*|\/dev\/null)\n\+\+\+ b\//;
const NEXT_FILE = /\n(?=--- .*\n(?:\+\+\+ |@@ ))/;
const CUT_SHORT = /(…|more characters are not shown\.\])\n?$/;

export function proposal({ tool, arguments: args, preview }) {
  preview ??= "";
  if (!preview.startsWith("--- ")) {
    return [argumentsOf(args), preview && preview !== args?.command && h("pre.block", exactly(preview))];
  }
  // Only of the built-in tools is it known that the diff tells all that the call does, and on which lines.
  if (!["edit_file", "write_file"].includes(tool) || !BUILT_IN_HEADER.test(preview)) {
    return [preview.split(NEXT_FILE).map((each) => diff(each, false)), argumentsOf(args)];
  }
  if (!CUT_SHORT.test(preview)) return diff(preview, true);
  const note = h("p.notice.warn", "This change is too long to show as a diff. The whole call follows it.");
  return [note, diff(preview, true), argumentsOf(args)];
}

export function argumentsOf(args) {
  if (args === null || typeof args !== "object") return args ? [h("pre.block", exactly(args))] : [];
  const isCommand = ([name, value]) => name === "command" && typeof value === "string";
  const others = Object.entries(args).filter((pair) => !isCommand(pair));
  const row = ([name, value]) => h("div", h("dt", exactly(name)), h("dd", exactly(asText(value, 2) || '""')));
  return [
    Object.entries(args).some(isCommand) && h("pre.block.command", exactly(args.command)),
    others.length > 0 && h("dl.block.arguments", others.map(row)),
  ];
}

function diff(text, hasLineNumbers) {
  const [before, ...lines] = text.replace(/\n$/, "").split("\n");
  const path = (lines[0]?.startsWith("+++ ") ? lines.shift() : before).replace(/^(\+\+\+ (b\/)?|--- )/, "");
  const tally = (sign) => lines.filter((line) => line.startsWith(sign)).length;

  function row(line) {
    const hunk = /^@@ -[\d,]+ \+(\d+)[\d,]* @@$/.exec(line);
    if (hunk) return h("span.hunk", hasLineNumbers ? `From line ${Math.max(hunk[1], 1)}` : "…");
    return h(DIFF_LINES[line[0]] ?? "span", exactly(line || " "));
  }

  return h(
    "figure.block.diff",
    h(
      "figcaption",
      h("span.path", exactly(path)),
      before === "--- /dev/null" && h("span.tag", "new file"),
      h("span.tally", h("span.added", `+${tally("+")}`), " ", h("span.removed", `−${tally("-")}`)),
    ),
    h("pre", lines.map(row)),
  );
}
