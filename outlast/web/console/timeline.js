// A run's checkpoints, the newest first. Choosing one opens the dialog that restores or forks it.

import { get, runPath } from "./api.js";
import { button, sender } from "./commands.js";
import { h, keyedList } from "./dom.js";
import { capital, clock, moment } from "./format.js";
import { openCheckpoint } from "./going_back.js";
import { problemLine } from "./parts.js";
import { session } from "./session.js";
import { readable } from "./visible.js";

const FIRST = 12;
const PAGE = 50;
const MAX_ROWS = 2000;

/** `hasFiles()` says whether the run's workspace is snapshotted. */
export function timeline(run, { hasFiles, onRestored }) {
  let [known, hasOlder, isBrowsing] = [[], false, false];
  const [rows, problem] = [h("ol.timeline"), problemLine()];
  const showRows = keyedList(rows, (checkpoint) => checkpoint.version, row);
  const older = button("Show older", "small.more", () => send("", showOlder), { hidden: true });
  const send = sender(older, problem);
  const hint = !session.readOnly && h("p.hint", "Choose one to restore or fork the run.");
  const element = h("section", { hidden: true }, h("h2", "Checkpoints"), hint, rows, problem.element, older);

  function draw() {
    showRows(known.toReversed());
    if (!hasOlder && document.activeElement === older) rows.lastElementChild.firstElementChild.focus();
    [element.hidden, older.hidden] = [!known.length, !hasOlder];
  }

  async function showOlder() {
    isBrowsing = true;
    const page = await get(runPath(run, "checkpoints"), { before: known[0].version, limit: PAGE });
    [known, hasOlder] = [
      [...page.items, ...known.filter((each) => each.version > (page.items.at(-1)?.version ?? 0))],
      page.next !== null,
    ];
    draw();
  }

  /** Resolves to whether the run has any checkpoint yet. */
  async function refresh() {
    // Rows that a person has asked for, or has the focus on, are kept when newer ones come.
    const hasFocus = () => rows.contains(document.activeElement) || document.querySelector("dialog");
    const isInUse = () => (isBrowsing || hasFocus()) && known.length < MAX_ROWS;
    const page = await get(runPath(run, "checkpoints"), { limit: isInUse() ? 4 * PAGE : FIRST });
    const newest = known.at(-1)?.version;
    if (isInUse() && page.items[0]?.version <= newest + 1) {
      known = [...known, ...page.items.filter((each) => each.version > newest)];
    } else if (!hasFocus() || !known.length) {
      [known, hasOlder, isBrowsing] = [page.items, page.next !== null, false];
    }
    draw();
    return known.length > 0;
  }

  function row(checkpoint) {
    const { version, did, created_at } = checkpoint;
    const label = [
      h("span.version", h("span.unseen", "Checkpoint "), `${version}`),
      " ",
      h("span.clipped", { title: readable(did) }, capital(readable(did))),
      " ",
      h("time", { datetime: created_at, title: moment(created_at) }, clock(created_at)),
    ];
    const open = () => openCheckpoint(run, checkpoint, { hasFiles: hasFiles(), onRestored });
    return { element: h("li", session.readOnly ? h("div.point", label) : button(label, "point", open)), update() {} };
  }

  return { element, refresh };
}
