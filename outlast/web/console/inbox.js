// The inbox: everything that waits for a person, in every run. The server finds, orders and counts it.

import { list } from "./api.js";
import { button } from "./commands.js";
import { fill, h, setText } from "./dom.js";
import { filters } from "./filters.js";
import { count, number } from "./format.js";
import { emptyState, loading, problemLine } from "./parts.js";
import { poll } from "./poll.js";
import { asStatus } from "./receipts.js";
import { requestList } from "./requests.js";

const FIRST_RUNS = 50;
const KINDS = {
  approval: "Approvals",
  uncertain: "Uncertain calls",
  question: "Questions",
  review: "Reviews",
  limit: "Limits",
};

/** `onCount` is told how many requests wait, whatever the filters are. */
export function inboxPage(query, signal, onCount) {
  let [wanted, requests, leaving, shownFor] = [FIRST_RUNS, null, null, null];
  const [problem, spinner, cards, tally] = [problemLine(), loading(), h("div"), h("p.muted", { role: "status" })];
  const bar = filters(query, signal, () => {
    wanted = FIRST_RUNS;
    refresh();
  });
  const agents = bar.menu("agent", "Agent", "Any agent", { wordFor: (name) => name });
  const kinds = bar.menu("kind", "Kind", "Any kind", { wordFor: (kind) => KINDS[kind] ?? kind });
  const nothing = emptyState("inbox", "Nothing waits for you", "When an agent needs a person, it appears here.");
  const noMatch = emptyState("inbox", "No request matches", "Change the search or the filters.");
  const clear = button("Clear answered", "small", () => requests.clearClosed());
  const more = button("Show more", "more", () => {
    wanted *= 2;
    refresh();
  });
  for (const each of [nothing, noMatch, more, clear]) each.hidden = true;
  signal.addEventListener("abort", () => leaving?.abort());

  function startList() {
    leaving?.abort();
    leaving = new AbortController();
    requests = requestList({
      keptAs: "answered",
      isSudden: requests !== null, // It takes the place of the list for another search.
      showsRun: true,
      signal: leaving.signal,
      onChange(hasClosed) {
        clear.hidden = !hasClosed;
        refresh();
      },
    });
    fill(cards, requests.element);
    clear.hidden = true;
  }

  async function read() {
    const asked = () => JSON.stringify(["search", "agent", "kind", "label"].map((name) => bar.chosen[name] || ""));
    const [askedFor, { search, agent, kind, label }] = [asked(), bar.chosen];
    const found = await list("inbox", { search, agent, kind, label }, wanted);
    if (signal.aborted || askedFor !== asked()) return;
    if (shownFor !== askedFor) {
      shownFor = askedFor;
      startList();
    }
    const statuses = [...found.items, ...found.receipts.map(asStatus)];
    requests.update(statuses);
    agents.update(found.agents);
    kinds.update(found.kinds);
    const all = waitingIn(found);
    const shown = statuses.reduce((sum, status) => sum + status.pending.length, 0);
    const fit = bar.isNarrowed() ? `${number(found.requests)} of ${count(all, "request")}` : count(all, "request");
    setText(
      tally,
      all ? `${fit}, the oldest first${shown < found.requests ? `. ${number(shown)} are shown` : ""}.` : "",
    );
    [spinner.hidden, more.hidden] = [true, !found.hasMore && found.receipts.length < wanted];
    [nothing.hidden, noMatch.hidden] = [all > 0, !all || found.requests > 0];
    onCount(all);
  }

  const onError = (error) => {
    problem.show(error);
    if (error) spinner.hidden = true;
  };
  const refresh = poll(read, { everyMs: 2000, signal, onError });
  const element = h(
    "div.page.narrow",
    h(
      "header.page-head",
      h("div", h("h1", "Inbox"), h("p.muted", "What agents need from a person before they go on.")),
    ),
    h("div.filters", { role: "search" }, bar.searchBox("Find a request"), agents.element, kinds.element),
    h("div.tally-line", tally, bar.chosenLabel(), clear),
    [problem.element, spinner, cards, nothing, noMatch, more],
  );
  return { title: "Inbox", element, countsInbox: true };
}

export const waitingIn = ({ kinds }) => Object.values(kinds).reduce((sum, each) => sum + each, 0);
