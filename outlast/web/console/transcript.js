// A run's conversation. It opens at the end of the log and holds only a stretch of it, so length costs nothing.

import { get, runPath } from "./api.js";
import { button, sender } from "./commands.js";
import { h, keyedList } from "./dom.js";
import { loading, problemLine } from "./parts.js";
import { poll } from "./poll.js";
import { rowView } from "./row_views.js";
import { rowsOf } from "./rows.js";
import { keepAtEnd } from "./scrolling.js";
import { follow } from "./stream.js";

const PAGE_EVENTS = 200;
const KEPT_EVENTS = 600;

/** `below` stands under the last row. `onChange` gets the newest events whenever the log has grown. */
export function transcript(run, below, signal, onChange) {
  let [events, operations, frame] = [[], [], 0];
  // While the person reads further up, events past this `seq` are not drawn, so the page stays small.
  let heldAt = null;
  const streamed = new Map();
  const [rows, problem, spinner] = [h("ol.rows"), problemLine(), loading()];
  const showRows = keyedList(rows, (row) => row.key, rowView);
  const earlier = button("Show earlier", "small.more", () => send("", showEarlier), { hidden: true });
  const send = sender(earlier, problem);
  const content = h("div.column", earlier, spinner, rows, below);
  const scroller = h("section.transcript", { "aria-label": "Conversation", tabindex: 0 }, content);
  const end = keepAtEnd(scroller, content, signal, () => {
    heldAt = end.isFollowing ? null : (events.at(-1)?.seq ?? 0) + KEPT_EVENTS;
    drawSoon();
  });

  function draw() {
    frame = 0;
    const isInUse = rows.contains(document.activeElement) || !getSelection().isCollapsed;
    if (end.isFollowing && events.length > (isInUse ? 4 : 1) * KEPT_EVENTS)
      events = events.slice(-KEPT_EVENTS + PAGE_EVENTS);
    const byStep = new Map(operations.map((each) => [each.step, each]));
    const drawn = heldAt === null ? events : events.filter((event) => event.seq <= heldAt);
    showRows(rowsOf(drawn, streamed).map((row) => ({ ...row, operation: byStep.get(row.key) })));
    earlier.hidden = !(events[0]?.seq > 1);
  }

  const drawSoon = () => (frame ||= requestAnimationFrame(draw));

  function take(batch) {
    for (const event of batch) {
      if (event.type === "text.delta")
        streamed.set(event.step, (event.offset ? (streamed.get(event.step) ?? "") : "") + event.text);
      else events.push(event);
      if (event.type === "step.ended") streamed.delete(event.step);
    }
    problem.show(null);
    drawSoon();
    if (batch.some((event) => event.type !== "text.delta")) onChange(batch);
  }

  async function showEarlier() {
    end.leave();
    const page = await get(runPath(run, "events"), { before: events[0].seq, limit: PAGE_EVENTS });
    if (page.items.at(-1)?.seq !== events[0].seq - 1) return;
    const anchor = rows.lastElementChild;
    const [top, hadFocus] = [anchor?.getBoundingClientRect().top, document.activeElement === earlier];
    events = [...page.items, ...events];
    draw();
    if (anchor?.isConnected) scroller.scrollTop += anchor.getBoundingClientRect().top - top;
    if (hadFocus && earlier.hidden) scroller.focus({ preventScroll: true });
  }

  const opening = new AbortController();
  signal.addEventListener("abort", () => opening.abort());
  async function open() {
    events = (await get(runPath(run, "events"), { limit: PAGE_EVENTS })).items;
    opening.abort();
    problem.show(null);
    spinner.hidden = true;
    draw();
    onChange(events);
    follow(run, events.at(-1)?.seq ?? 0, { onEvents: take, onProblem: problem.show, signal });
  }
  poll(open, { everyMs: 2000, signal: opening.signal, onError: problem.show });

  return {
    element: h("div.transcript-frame", problem.element, scroller, end.button),
    toEnd: end.go,
    showOperations(latestOperations) {
      operations = latestOperations;
      drawSoon();
    },
  };
}
