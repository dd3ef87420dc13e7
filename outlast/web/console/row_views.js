// How each kind of transcript row looks. A view redraws only what has changed, so selections and open rows stay.

import { button } from "./commands.js";
import { fill, h, redrawing, setText } from "./dom.js";
import { clock, duration, moment, number, sentence } from "./format.js";
import { icon } from "./icons.js";
import { runLink } from "./parts.js";
import { argumentsOf } from "./proposal.js";
import { readable, spelt } from "./visible.js";
import { gistOf, progressOf, reasonOf } from "./words.js";

const FIRST_CHARS = 20_000;
const MAX_CHARS = 2_000_000;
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
function longText(selector, text, limit = FIRST_CHARS) {
  const [element, left] = [
    h(selector, { dir: "auto", tabindex: -1 }, readable(text.slice(0, limit))),
    text.length - limit,
  ];
  const showMore = () => {
    const longer = longText(selector, text, limit * 10);
    element.replaceWith(longer);
    longer.focus({ preventScroll: true });
  };
  const rest = `${number(left)} more characters`;
  if (left > 0)
    element.append(h("div.rest", limit < MAX_CHARS ? button(`Show more (${rest})`, "small", showMore) : `[${rest}]`));
  return element;
}

function said({ said: message, at }) {
  const time = h("time", { datetime: at, title: moment(at) }, clock(at));
  const files = message.attachments?.map((name) => h("span.tag", readable(name)));
  const head = h("p.speaker", h("strong", readable(message.by || "Message")), time);
  return fixed(h("li.said", head, longText("div.prose", message.text), files));
}

function reply() {
  const [streamed, thinking] = [document.createTextNode(""), h("p.thinking", icon("busy"), "Thinking…")];
  const element = h("li.reply", h("span.unseen", "Agent: "), h("div.prose", { dir: "auto" }, streamed), thinking);
  let shown = null;
  return {
    element,
    update({ text, isOpen }) {
      thinking.hidden = !isOpen || text !== "";
      if (text === shown) return;
      if (shown !== null && text.startsWith(shown)) streamed.appendData(readable(text.slice(shown.length)));
      else streamed.data = readable(text);
      shown = text;
    },
  };
}

function call() {
  const [summary, body, tail] = [h("summary"), h("div.call-body"), h("pre.tail")];
  const details = h("details", { ontoggle: () => drawBody() }, summary, body);
  const [progress, parts] = [h("span.took"), h("span.call-line")];
  summary.append(parts, progress, icon("chevron"));
  let [row, drawn] = [{}, null];

  const drawLine = redrawing(parts, ({ tool, gist, status }) => {
    const [mark, tone] = status ? (ENDINGS[status] ?? ["dash", "plain"]) : ["busy", "info"];
    const word = h(status === "completed" || !status ? "span.unseen" : `span.verdict.${tone}`, status ?? "running");
    return [h(`span.mark.${tone}`, icon(mark)), h("code.tool", spelt(tool)), h("code.gist.clipped", spelt(gist)), word];
  });

  // Most calls are never opened, so their output is not put in the page until they are.
  function drawBody() {
    const { start, end } = row;
    if (!details.open || drawn === `${start?.seq} ${end?.seq}`) return;
    drawn = `${start?.seq} ${end?.seq}`;
    const [output, child] = [end?.output ?? end?.partial?.text, (start ?? end).child];
    const why = end && end.status !== "completed" && !end.output && (end.detail || reasonOf(end.reason));
    fill(
      body,
      start && argumentsOf(start.arguments ?? null),
      why && h("p.muted", readable(sentence(why))),
      output && longText("pre.block.output", output.trimEnd()),
      end?.attachments?.map((name) => h("p.muted", `Attached: ${readable(name)}`)),
      end?.status === "completed" && !output && h("p.muted", "No output."),
      child && h("p", runLink(child, "Open the sub-agent's run")),
    );
  }

  return {
    element: h("li.call", details, tail),
    update(latest) {
      const { start, end, operation, verdict, isWaiting } = latest;
      if (["start", "end", "operation", "verdict", "isWaiting"].every((name) => row[name] === latest[name])) return;
      row = latest;
      const status = verdict ?? end?.status ?? (isWaiting ? "waiting" : undefined);
      drawLine({ tool: (start ?? end).tool, gist: gistOf(start?.arguments), status });
      const took = end?.output != null && end.duration_ms >= 1000 ? duration(end.duration_ms) : "";
      setText(progress, !end && operation ? progressOf(operation) : took);
      setText(tail, end ? "" : readable(operation?.tail?.trimEnd().split("\n").slice(-TAIL_LINES).join("\n") ?? ""));
      drawBody();
    },
  };
}

function note({ tone, text }) {
  const isQuiet = tone === "plain" || tone === "decision";
  const mark = icon({ decision: "person", plain: "dash", info: "clock" }[tone] ?? "warning");
  return fixed(h(isQuiet ? "li.note" : `li.note.notice.${tone}`, mark, longText("div.prose", text)));
}

const rule = ({ text, isMarked }) => fixed(h(isMarked ? "li.rule.marked" : "li.rule", h("span", readable(text))));

export function rowView(row) {
  const view = { said, reply, call, note, rule }[row.kind](row);
  view.element.classList.toggle("childs", row.isChilds);
  return view;
}
