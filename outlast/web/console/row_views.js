// How each kind of transcript row looks. A view redraws only what has changed, so selections and open rows stay.

import { attachments, openText } from "./blobs.js";
import { button } from "./commands.js";
import { fill, h, redrawing, setText } from "./dom.js";
import { clock, count, duration, moment, number, sentence } from "./format.js";
import { undoOf } from "./going_back.js";
import { icon } from "./icons.js";
import { markdownIn } from "./markdown.js";
import { runLink } from "./parts.js";
import { argumentsOf } from "./proposal.js";
import { coloured } from "./terminal.js";
import { readable, spelt } from "./visible.js";
import { gistOf, progressOf, reasonOf } from "./words.js";

const FIRST_CHARS = 20_000;
const OUTPUT_CHARS = 32_000; // All that the log keeps of one.
const MAX_CHARS = 2_000_000;
const MAX_MARKDOWN_CHARS = 100_000;
const TAIL_LINES = 6;
const ENDINGS = {
  completed: ["check", "good"],
  failed: ["cross", "bad"],
  denied: ["cross", "bad"],
  uncertain: ["warning", "warn"],
  waiting: ["clock", "info"],
  "settled as done": ["check", "good"],
  "settled as failed": ["cross", "bad"],
};

const fixed = (element) => ({ element, update() {} });

/** A message may hold 16 MiB and an output 64, and laying that out would freeze the page. */
function longText(selector, text, draw = readable, limit = FIRST_CHARS) {
  const [element, left] = [h(selector, { dir: "auto", tabindex: -1 }, draw(text.slice(0, limit))), text.length - limit];
  const showMore = () => {
    const longer = longText(selector, text, draw, limit * 10);
    element.replaceWith(longer);
    longer.focus({ preventScroll: true });
  };
  const rest = `${number(left)} more characters`;
  if (left > 0)
    element.append(h("div.rest", limit < MAX_CHARS ? button(`Show more (${rest})`, "small", showMore) : `[${rest}]`));
  return element;
}

function bubble(run, message, ...beside) {
  const head = h("p.speaker", h("strong", readable(message.by || "Message")), beside);
  return h("li.said", head, longText("div.prose", message.text), attachments(run, message));
}

export function unreadView(run, message) {
  const element = bubble(run, message, h("span", "Not read yet"));
  element.classList.add("queued");
  return fixed(element);
}

function said({ run, seq, said: message, at, canGoBack }, goBack) {
  const label = "Go back to before this message";
  const open = () => goBack({ to: `before:${seq}`, label: "before this message" });
  const back =
    canGoBack && goBack && button(icon("back"), "quiet.go-back", open, { "aria-label": label, title: label });
  return fixed(bubble(run, message, h("time", { datetime: at, title: moment(at) }, clock(at)), back));
}

function reply() {
  const [text, rest, thinking] = [h("div.markdown"), h("div"), h("p.thinking", icon("busy"), "Thinking…")];
  const [draw, showRest] = [markdownIn(text), redrawing(rest, (more) => more && longText("div.prose", more))];
  let shown = null;
  return {
    element: h("li.reply", h("span.unseen", "Agent: "), text, rest, thinking),
    update(row) {
      thinking.hidden = !row.isOpen || row.text !== "";
      if (row.text === shown) return;
      shown = row.text;
      draw(shown.slice(0, MAX_MARKDOWN_CHARS));
      showRest(shown.slice(MAX_MARKDOWN_CHARS));
    },
  };
}

function call(_, goBack) {
  const [summary, body, tail] = [h("summary"), h("div.call-body"), h("pre.tail")];
  const details = h("details", { ontoggle: () => drawBody() }, summary, body);
  const [progress, parts] = [h("span.took"), h("span.call-line")];
  summary.append(parts, progress, icon("chevron"));
  const drawTail = redrawing(tail, (text) => text && coloured(text));
  let [row, drawn] = [{}, null];

  const drawLine = redrawing(parts, ({ tool, gist, status }) => {
    const [mark, tone] = status ? (ENDINGS[status] ?? ["dash", "plain"]) : ["busy", "info"];
    const word = h(status === "completed" || !status ? "span.unseen" : `span.verdict.${tone}`, status ?? "running");
    return [h(`span.mark.${tone}`, icon(mark)), h("code.tool", spelt(tool)), h("code.gist.clipped", spelt(gist)), word];
  });

  // Most calls are never opened, so their output is not put in the page until they are.
  function drawBody() {
    const { run, start, end, closing, settled } = row;
    const seqs = [start, end, closing, settled].map((event) => event?.seq).join();
    if (!details.open || drawn === seqs) return;
    drawn = seqs;
    const result = settled?.decision === "done" ? settled : end;
    const [output, { child, tool }] = [result?.output ?? end?.partial?.text, start ?? end];
    const why = end && end.status !== "completed" && !end.output && (end.detail || reasonOf(end.reason));
    const whole = (what, blob) =>
      blob && button(`Show the whole ${what}`, "small", () => openText(`The ${what} of ${spelt(tool)}`, run, blob));
    const back = () => goBack({ to: `before:${start.seq}`, label: "before this call" });
    fill(
      body,
      start && argumentsOf(start.arguments ?? null),
      why && h("p.muted", readable(sentence(why))),
      output && longText("pre.block.output", output.trimEnd(), coloured, OUTPUT_CHARS),
      result && attachments(run, result),
      closing && h("p.muted", readable(closing.output ?? "")),
      end?.status === "completed" && !output && !end.attachments && h("p.muted", "No output."),
      h(
        "div.actions",
        whole("input", start?.blob),
        whole("output", result?.blob),
        start && goBack && button([icon("back"), "Go back to before this call"], "small", back),
        child && runLink(child, "Open the sub-agent's run"),
      ),
    );
  }

  return {
    element: h("li.call", details, tail),
    update(latest) {
      const { start, end, operation, verdict, isWaiting } = latest;
      if (["start", "end", "operation", "verdict", "isWaiting", "closing"].every((name) => row[name] === latest[name]))
        return;
      row = latest;
      const status =
        verdict ?? end?.status ?? (latest.isInherited ? "open at the fork" : isWaiting ? "waiting" : undefined);
      drawLine({ tool: (start ?? end).tool, gist: gistOf(start?.arguments), status });
      const took = end?.output != null && end.duration_ms >= 1000 ? duration(end.duration_ms) : "";
      const attached = end?.attachments && count(end.attachments.length, "attachment");
      setText(progress, !end && operation ? progressOf(operation) : [attached, took].filter(Boolean).join(" · "));
      drawTail(end ? "" : operation?.tail?.trimEnd().split("\n").slice(-TAIL_LINES).join("\n"));
      drawBody();
    },
  };
}

function note({ tone, text }) {
  const isQuiet = tone === "plain" || tone === "decision";
  const mark = icon({ decision: "person", plain: "dash", info: "clock" }[tone] ?? "warning");
  return fixed(h(isQuiet ? "li.note" : `li.note.notice.${tone}`, mark, longText("div.prose", text)));
}

function rule({ text, restored }, goBack) {
  if (!restored) return fixed(h("li.rule", h("span", readable(text))));
  const { origin, workspace, previous } = restored;
  const from = origin && [
    " · from ",
    runLink(origin),
    workspace && [" · its files are in ", h("code", spelt(workspace))],
  ];
  const undo = !origin && previous && goBack && button("Undo…", "small", () => goBack(undoOf(restored)));
  return fixed(h("li.rule.marked", h("span", readable(text), from), undo));
}

/** `goBack` opens the dialog that restores or forks. It is null where the person cannot do that. */
export function rowView(row, goBack) {
  const view = { said, reply, call, note, rule }[row.kind](row, row.isInherited ? null : goBack);
  const mark = h("span.tag.forgotten-mark", "Forgotten");
  view.element.classList.toggle("childs", row.isChilds);
  view.element.classList.toggle("inherited", row.isInherited);
  return {
    element: view.element,
    update(latest) {
      view.update(latest);
      if (latest.isForgotten === view.element.matches(".forgotten")) return;
      view.element.classList.toggle("forgotten", latest.isForgotten);
      if (!latest.isForgotten) mark.remove();
      else if (["said", "reply", "call"].includes(row.kind))
        (view.element.querySelector("summary, .speaker") ?? view.element).prepend(mark);
    },
  };
}
