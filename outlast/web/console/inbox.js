// The inbox: everything that waits for a person, in every run.

import { button } from "./commands.js";
import { h } from "./dom.js";
import { emptyState, loading, problemLine } from "./parts.js";
import { requestList } from "./requests.js";

/** The shell reads the inbox on every page, for its count. `inbox` is what it has read, and how to have it read more. */
export function inboxPage(inbox) {
  const [problem, spinner, openedAt] = [problemLine(), loading(), performance.now()];
  const requests = requestList({ showsRun: true, onAnswered: () => inbox.refresh() });
  const empty = emptyState(
    "inbox",
    "Nothing waits for you",
    "When an agent needs an approval or an answer, it appears here.",
  );
  const more = button("Show more", "more", () => {
    inbox.wanted *= 2;
    inbox.refresh();
  });
  empty.hidden = more.hidden = true;
  const head = h(
    "header.page-head",
    h("div", h("h1", "Inbox"), h("p.muted", "What agents need from a person before they go on.")),
  );

  function showInbox() {
    const { items, hasMore, askedAt } = inbox.latest;
    if (askedAt < openedAt) return;
    // Whoever has waited longest comes first.
    requests.update(
      items.toSorted((one, other) => one.updated_at.localeCompare(other.updated_at)),
      askedAt,
    );
    [spinner.hidden, empty.hidden, more.hidden] = [true, items.length > 0, !hasMore];
  }

  function showInboxError(error) {
    problem.show(error);
    if (error) spinner.hidden = true;
  }

  const element = h("div.page.narrow", head, problem.element, spinner, requests.element, empty, more);
  return { title: "Inbox", element, showInbox, showInboxError };
}
