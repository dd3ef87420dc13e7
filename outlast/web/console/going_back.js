// The dialog that restores a run to a checkpoint, or forks it there. It first shows what will and will not be undone.

import { get, post, runPath } from "./api.js";
import { button } from "./commands.js";
import { openDialog } from "./dialog.js";
import { announce, checkbox, field, h, newId, redrawing, setText } from "./dom.js";
import { moment, number } from "./format.js";
import { loading, runAddress } from "./parts.js";
import { poll } from "./poll.js";
import { fileList, forkPreview, restorePreview } from "./preview.js";

const WAYS = {
  restore: ["Restore this run", "The agent stops, goes back, and waits to be resumed. You can undo this."],
  fork: ["Fork a copy", "A new run begins there. This one is left as it is."],
};
const WAIT_FOR_WORKER_S = 10;

/** `to` names the checkpoint, and `label` says it in words, such as "before this call". */
export function openGoingBack(run, { to, label, withFiles = false }, onRestored) {
  let [way, preview] = ["restore", null];
  const [group, when, effects] = [newId(), h("p.muted"), h("div.stack.preview", { role: "status" }, loading())];
  const [files, allFiles] = [
    checkbox("Also undo this run's changes to files"),
    checkbox("Undo everyone else's changes to files too"),
  ];
  const [why, id] = [h("input"), h("input", { autocapitalize: "off" })];
  const idField = field("Id of the new run (optional)", id);
  const ways = Object.entries(WAYS).map(([name, [title, meaning]]) => {
    const input = h("input", {
      type: "radio",
      name: group,
      checked: name === way,
      onchange: () => ((way = name), draw()),
    });
    return h("label.check.way", input, h("span", h("strong", title), h("span.hint", meaning)));
  });
  files.input.checked = withFiles;
  for (const { input } of [files, allFiles]) input.addEventListener("change", draw);
  const whichFiles = () =>
    way === "restore" && Boolean(preview?.own_files) && files.input.checked && (allFiles.input.checked ? "all" : true);
  const drawEffects = redrawing(effects, ([way, which, preview]) =>
    way === "fork" ? forkPreview(preview) : restorePreview(preview, which),
  );

  function draw() {
    idField.hidden = way !== "fork";
    ways[1].hidden = preview?.forgets === null;
    files.element.hidden = way === "fork" || !preview?.own_files;
    allFiles.element.hidden = !whichFiles();
    setText(dialog.go, way === "fork" ? "Fork" : "Restore");
    dialog.go.disabled = !preview || (preview.forgets === null && !whichFiles());
    if (!preview) return;
    setText(when, `Checkpoint ${preview.version} · ${moment(preview.created_at)}`);
    drawEffects([way, whichFiles(), { ...preview, newest_version: 0 }]);
  }

  const fields = () => ({
    to: preview.version,
    files: whichFiles(),
    why: why.value.trim(),
    id: way === "fork" ? id.value.trim() : "",
  });
  const dialog = openDialog({
    title: `Go back to ${label}`,
    body: [
      when,
      h("div.ways", { role: "radiogroup", "aria-label": "How to go back" }, ways),
      [files.element, allFiles.element, effects, idField, field("Reason (optional)", why)],
    ],
    confirm: "Restore",
    intent: () => [way, fields()],
    async submit(key) {
      const done = await post(runPath(run, way), fields(), key, { wait: WAIT_FOR_WORKER_S });
      announce(`${done.run} ${"restored_from" in done ? "is at" : "will go back to"} checkpoint ${preview.version}.`);
      if (done.run !== run) return void (location.hash = runAddress(done.run));
      onRestored();
      if (done.files) showFiles(done, onRestored);
    },
  });

  // The run may go on while the person reads.
  async function read() {
    preview = await get(runPath(run, "preview"), { to: preview?.version ?? to });
    draw();
  }

  function onError(error) {
    if (!error) return;
    preview = null;
    effects.hidden = true;
    dialog.problem.show(error);
    stop.abort();
    draw();
  }

  const stop = new AbortController();
  draw();
  poll(read, { everyMs: 2000, signal: AbortSignal.any([dialog.signal, stop.signal]), onError });
}

/** Where a restore's undo goes back to. */
export const undoOf = ({ previous, files }) => ({
  to: previous,
  label: "before the restore",
  withFiles: Boolean(files),
});

/** Names each file that a restore has changed or left. */
function showFiles(done, onRestored) {
  const { written, removed, written_files, removed_files, left } = done.files;
  if (!written && !removed && !Object.keys(left).length) return;
  const undo = () => {
    dialog.close();
    openGoingBack(done.run, undoOf(done), onRestored);
  };
  const dialog = openDialog({
    title: `Files: ${number(written)} put back, ${number(removed)} removed`,
    body: [
      h("div.notice.writes", fileList("Files", { written_files, removed_files, left })),
      button("Undo the restore…", "", undo),
    ],
    dismiss: "Close",
  });
}
