// A run's conversation. It opens at the end of the log and holds only a stretch of it, so length costs nothing.

import { get, runPath } from "./api.js";
import { button, sender } from "./commands.js";
import { h, keyedList } from "./dom.js";
import { placeBefore } from "./history.js";
import { loading, problemLine } from "./parts.js";
import { poll } from "./poll.js";
import { rowView, unreadView } from "./row_views.js";
import { rowsOf } from "./rows.js";
import { keepAtEnd } from "./scrolling.js";
import { follow } from "./stream.js";

const PAGE_EVENTS = 200;
const KEPT_EVENTS = 600;

const isEndOfMessage = (each) => !each.type || each.type === "command.failed";

/** `below` stands under the last row. `onChange` gets the newest events whenever the log has grown. */
export function transcript(run, below, { signal, goBack, onChange }) {
  let [events, status, frame] = [[], { operations: [], unread: [] }, 0];
  // While the person reads further up, events past this `seq` are not drawn, so the page stays small.
  let heldAt = null;
  const streamed = new Map();
  const [rows, problem, spinner] = [h("ol.rows"), problemLine(), loading()];
  const showRows = keyedList(
    rows,
    (row) => row.id,
    (row) => rowView(row, goBack),
  );
  const unread = h("ol.rows.unread-rows");
  const showUnread = keyedList(
    unread,
    (message) => message.command,
    (message) => unreadView(run, message),
  );
  const after = h("div", { hidden: true }, unread, below); // Shown with the rows, which would push it down.
  const earlier = button("Show earlier", "small.more", () => send("", showEarlier), { hidden: true });
  const send = sender(earlier, problem);
  const content = h("div.column", earlier, spinner, rows, after);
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
    const byStep = new Map(status.operations.map((each) => [`${run} ${each.step}`, each]));
    const drawn = heldAt === null ? events : events.filter((event) => event.run !== run || event.seq <= heldAt);
    showRows(rowsOf(run, drawn, streamed).map((row) => ({ ...row, operation: byStep.get(row.id) })));
    // The log may be newer than the status.
    const over = new Set(
      events
        .flatMap((event) => [event, ...(event.messages ?? [])])
        .filter(isEndOfMessage)
        .map((each) => each.command),
    );
    showUnread(status.unread.filter((message) => !over.has(message.command)));
    earlier.hidden = !placeBefore(events);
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
    if (batch.some((event) => event.restored?.origin)) showInherited();
    drawSoon();
    if (batch.some((event) => event.type !== "text.delta")) onChange(batch);
  }

  async function readEarlier() {
    const [first, { run, before }] = [events[0], placeBefore(events)];
    const page = await get(runPath(run, "events"), { before, limit: PAGE_EVENTS });
    return events[0] === first ? page.items : [];
  }

  /** A fork that has done little is shown with the end of the conversation that it inherits. */
  async function showInherited() {
    try {
      while (events.length < PAGE_EVENTS && events[0]?.seq === 1 && placeBefore(events)) {
        const inherited = await readEarlier();
        if (!inherited.length) break;
        events = [...inherited, ...events];
      }
    } catch (error) {
      problem.show(new Error(`The conversation that this fork inherits cannot be shown. ${error.message}`));
    }
    drawSoon();
  }

  async function showEarlier() {
    end.leave();
    const found = await readEarlier();
    const anchor = rows.lastElementChild;
    const [top, hadFocus] = [anchor?.getBoundingClientRect().top, document.activeElement === earlier];
    events = [...found, ...events];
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
    await showInherited();
    [spinner.hidden, after.hidden] = [true, false];
    draw();
    onChange(events.filter((event) => event.run === run));
    follow(run, events.at(-1)?.seq ?? 0, { onEvents: take, onProblem: problem.show, signal });
  }
  poll(open, {
    everyMs: 2000,
    signal: opening.signal,
    onError: (error) => (problem.show(error), error && (after.hidden = false)),
  });

  return {
    element: h("div.transcript-frame", problem.element, scroller, end.button),
    toEnd: end.go,
    update(latest) {
      status = latest;
      drawSoon();
    },
  };
}
