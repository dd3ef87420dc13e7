// The server's preview of a restore or a fork, in words.

import { h } from "./dom.js";
import { count, number } from "./format.js";
import { runLink } from "./parts.js";
import { spelt } from "./visible.js";
import { callLabel } from "./words.js";

const SHOWN_FILES = 500;
const AND = new Intl.ListFormat("en");

export function restorePreview(preview, whichFiles) {
  const effects = { false: preview.without_files, true: preview.own_files, all: preview.all_files }[whichFiles];
  const stay = whichFiles ? "What they did outside these files stays" : "What they did stays";
  return [
    h(
      "p",
      preview.forgets
        ? `The agent forgets ${forgotten(preview)}.`
        : "Its harness cannot forget anything, so only files can go back.",
    ),
    whichFiles && filesToChange(effects, preview.saw_workspace),
    writes(effects, preview, "will not be undone", `${stay}, and the agent may do the same again.`),
  ];
}

export function forkPreview(preview) {
  return [
    h("p", `The copy inherits the conversation, less ${forgotten(preview)}.`),
    preview.own_files
      ? h(
          "p.notice.good",
          "It gets a folder of its own, with the files as they were then. Ignored and secret files are not copied.",
        )
      : h("p.notice.warn", "There is no snapshot of the files, so it works in this run's folder and can change them."),
    writes(preview.without_files, preview, "will stay", "The copy may do the same again."),
  ];
}

function forgotten({ forgets: { messages, replies, calls } }) {
  const parts = [
    messages && count(messages, "message"),
    replies && count(replies, "reply", "replies"),
    calls && count(calls, "call"),
  ];
  return AND.format(parts.filter(Boolean)) || "nothing";
}

function filesToChange(effects, sawWorkspace) {
  const changed = effects.written_files.length + effects.removed_files.length;
  return h(
    "div.notice.info.writes",
    h("strong", changed ? `${count(changed, "file")} will change` : "No file will change"),
    fileList("Files that will change or be left", effects),
    !sawWorkspace && h("p", "The workspace is on another machine, so changes since its last snapshot are not listed."),
  );
}

export function fileList(name, { written_files, removed_files, left }) {
  const rows = [
    ...Object.entries(left).map(([path, why]) => [path, `left: ${why}`]),
    ...removed_files.map((path) => [path, "removed"]),
    ...written_files.map((path) => [path, "put back"]),
  ];
  const row = ([path, what]) => h("li.spread", h("code", spelt(path)), h("span.what", what));
  return [
    rows.length > 0 && h("ul", { tabindex: 0, "aria-label": name }, rows.slice(0, SHOWN_FILES).map(row)),
    rows.length > SHOWN_FILES && h("p", `And ${number(rows.length - SHOWN_FILES)} more.`),
  ];
}

function writes({ writes, write_count: total }, { damaged, without_files }, fate, meaning) {
  const gap =
    damaged.length > 0 &&
    h("p.notice.bad", "Later checkpoints are damaged, so there may be writes that are not listed.");
  if (!total) {
    const none = without_files.write_count
      ? "Every write since then will be undone."
      : "The agent has made no writes since then.";
    return gap || h("p.notice.good", none);
  }
  const row = (write) =>
    h(
      "li.spread",
      h("code", spelt(callLabel(write))),
      write.child && runLink(write.child, "its writes"),
      write.status !== "completed" && h("span.tag", write.status),
    );
  return [
    h(
      "div.notice.warn.writes",
      h("strong", `${count(total, "write")} ${fate}`),
      h("p", meaning),
      h("ul", { tabindex: 0, "aria-label": "Writes that stay" }, writes.map(row)),
      total > writes.length && h("p", `These are the last ${number(writes.length)}.`),
    ),
    gap,
  ];
}
