// A list of requests that holds still: a button must never slide under a pointer that was aimed at another.

import { announce, h } from "./dom.js";
import { requestCard, requestKey } from "./request.js";

const LINGER_MS = 4000;

export function requestList({ showsRun, onAnswered }) {
  const element = h("div.requests", { tabindex: -1 });
  const entries = new Map();
  let isDrawn = false;
  const tell = (text) => {
    announce(text);
    onAnswered();
  };

  /** `statuses` must be whole: the list of runs clips long arguments. New requests go at the end. */
  function update(statuses, askedAt) {
    const open = new Set();
    for (const status of statuses) {
      for (const pending of status.pending) {
        const key = requestKey(status, pending);
        if (entries.get(key)?.closedAt) remove(key);
        if (!entries.has(key)) {
          entries.set(key, { card: requestCard(status, pending, { showsRun, isSudden: isDrawn, onAnswered: tell }) });
          element.append(entries.get(key).card.element);
        }
        entries.get(key).card.update(askedAt);
        open.add(key);
      }
    }
    for (const [key, entry] of entries) {
      if (open.has(key)) continue;
      entry.closedAt ??= performance.now();
      entry.card.close();
      if (mayGo(entry)) remove(key);
    }
    isDrawn = true;
  }

  function mayGo({ card, closedAt }) {
    // On a run's page the conversation shows the answer. In the inbox only the card does.
    const isInUse = card.hasDraft() || (showsRun && card.answeredAt);
    if (isInUse && card.element.contains(document.activeElement)) return false;
    const isOld = performance.now() - closedAt > LINGER_MS;
    const later = [...element.children].slice([...element.children].indexOf(card.element) + 1);
    const wouldShift = element.matches(":hover") && later.some((each) => !each.matches(".answered, .closed"));
    return !wouldShift && (isOld || (!showsRun && card.answeredAt));
  }

  function remove(key) {
    const gone = entries.get(key).card.element;
    const heir = gone.nextElementSibling ?? gone.previousElementSibling ?? element;
    if (gone.contains(document.activeElement)) heir.focus({ preventScroll: true });
    gone.remove();
    entries.delete(key);
  }

  return { element, update };
}
