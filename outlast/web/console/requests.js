// A list of requests that holds still. A card that is over keeps its place and its size, and says what became of it.

import { h } from "./dom.js";
import { draft, keepDraft } from "./drafts.js";
import { isFinal, wentWell } from "./fate.js";
import { requestCard, requestKey } from "./request.js";

const MAX_CLOSED = 50;

/** The cards that this person has answered are kept under `keptAs`, and are shown again on a later visit. */
export function requestList({ keptAs, showsRun, isSudden = false, signal, onChange }) {
  const element = h("div.requests", { tabindex: -1 });
  const entries = new Map();
  let isDrawn = false;

  function add(status, pending, sent) {
    const [leaving, askedAt] = [new AbortController(), pending.asked_at ?? status.updated_at];
    const options = {
      showsRun,
      isSudden: isSudden || isDrawn,
      signal: AbortSignal.any([signal, leaving.signal]),
      onChange: changed,
    };
    const entry = { card: requestCard(status, pending, sent, options), status, pending, sent, askedAt, leaving };
    const later = [...entries.values()].filter((each) => each.askedAt > askedAt).map((each) => each.card.element);
    element.insertBefore(entry.card.element, [...element.children].find((each) => later.includes(each)) ?? null);
    entries.set(requestKey(status, pending), entry);
    return entry;
  }

  /** `statuses` must be whole: the list of runs clips long arguments. */
  function update(statuses) {
    if (!isDrawn)
      for (const { status, pending, sent } of draft(keptAs) ?? []) add(status, pending, sent).card.followFate();
    const listed = new Set();
    for (const status of statuses) {
      for (const pending of status.pending) {
        const key = requestKey(status, pending);
        (entries.get(key) ?? add(status, pending, [])).card.update(status, pending);
        listed.add(key);
      }
    }
    for (const [key, entry] of entries) {
      entry.isListed = listed.has(key);
      if (!entry.isListed) entry.card.followFate();
    }
    isDrawn = true;
    const before = entries.size;
    tidy();
    if (entries.size < before) changed();
  }

  const closed = () => [...entries].filter(([, { card, isListed }]) => card.fate && !isListed);

  function tidy() {
    // On a run's page the conversation shows the answer. In the inbox only the card does.
    const isTold = ({ card }) => !showsRun && wentWell(card.fate) && !card.hasDraft();
    const surplus = closed()
      .filter(([, { card }]) => isFinal(card.fate))
      .slice(0, -MAX_CLOSED);
    for (const [key] of [...surplus, ...closed().filter(([, entry]) => isTold(entry))]) remove(key);
    const answered = [...entries.values()].filter(({ sent }) => sent.length);
    const keep = ({ status: { pending: _, operations, ...status }, pending, sent }) => ({ status, pending, sent });
    const kept = answered.length ? answered.map(keep) : null;
    if (JSON.stringify(kept) !== JSON.stringify(draft(keptAs) ?? null)) keepDraft(keptAs, kept);
  }

  function changed() {
    tidy();
    onChange([...entries.values()].some(({ card }) => card.fate));
  }

  function remove(key) {
    const entry = entries.get(key);
    if (!entry) return;
    const gone = entry.card.element;
    const heir = gone.nextElementSibling ?? gone.previousElementSibling ?? element;
    if (gone.contains(document.activeElement)) heir.focus({ preventScroll: true });
    gone.remove();
    entry.leaving.abort();
    entries.delete(key);
  }

  function clearClosed() {
    for (const [key] of closed()) remove(key);
    element.focus({ preventScroll: true });
    changed();
  }

  return { element, update, clearClosed };
}
