// The fleet: every run with its health. Active ones come first, then those that wait, then those that have ended.

import { list } from "./api.js";
import { button } from "./commands.js";
import { h, keyedList, setText } from "./dom.js";
import { ago, compact, money, number } from "./format.js";
import { icon } from "./icons.js";
import { emptyState, healthPill, loading, problemLine, runAddress, runLink } from "./parts.js";
import { poll } from "./poll.js";
import { session } from "./session.js";
import { openStart } from "./start.js";
import { readable } from "./visible.js";
import { doing, ENDED } from "./words.js";

const FIRST_RUNS = 50;
const FILTERS = {
  All: { all: true },
  Active: { state: ["starting", "running", "waiting_children"] },
  Waiting: { state: ["waiting_input", "waiting_approval", "waiting_resolution", "waiting_result", "waiting_timer", "paused"] },
  Ended: { state: ENDED },
};
const COLUMNS = { name: "Run", health: "Health", doing: "Doing", tokens: "Tokens", cost: "Cost", updated: "Updated" };

let chosen = "All";

export function fleetPage(signal) {
  let [wanted, latest] = [FIRST_RUNS, null];
  const [problem, spinner, rows, note] = [problemLine(), loading(), h("tbody"), h("p.hint")];
  const heads = Object.entries(COLUMNS).map(([name, title]) => h(`th.${name}`, { scope: "col" }, title));
  const table = h("table.card.fleet", { "aria-label": "Runs", hidden: true }, h("thead", h("tr", heads)), rows);
  const empty = emptyState("inbox", "No runs here", "Runs that fit your choice above appear here as they start.");
  const search = h("input", {
    type: "search",
    placeholder: "Find a run or an agent",
    "aria-label": "Find a run or an agent",
    oninput: draw,
  });
  const filters = Object.keys(FILTERS).map((name) =>
    button(name, "small", () => choose(name), { "aria-pressed": `${name === chosen}` }),
  );
  const more = button("Show more", "more", () => {
    wanted *= 2;
    refresh();
  });
  empty.hidden = more.hidden = true;
  const showRows = keyedList(rows, (status) => status.run, row);

  function choose(name) {
    [chosen, wanted] = [name, FIRST_RUNS];
    for (const each of filters) each.ariaPressed = `${each.textContent === name}`;
    refresh();
  }

  function draw() {
    if (!latest) return;
    const sought = search.value.trim().toLowerCase();
    const fits = ({ run, agent, labels, health }) =>
      [run, agent, health.word, ...Object.values(labels)].join("\n").toLowerCase().includes(sought);
    const shown = latest.items.filter(fits);
    showRows(shown);
    [spinner.hidden, table.hidden, empty.hidden, more.hidden] = [
      true,
      !shown.length,
      shown.length > 0,
      !latest.hasMore,
    ];
    setText(
      note,
      sought && latest.hasMore
        ? `Only the first ${number(latest.items.length)} runs were searched. Press Enter to open a run by its whole id.`
        : "",
    );
  }

  search.addEventListener("keydown", ({ key }) => {
    if (key !== "Enter" || !search.value.trim()) return;
    const only = rows.children.length === 1 && !latest.hasMore && rows.querySelector("a").hash;
    if (only || latest?.hasMore) location.hash = only || runAddress(search.value.trim());
  });

  async function read() {
    const filter = chosen;
    const found = await list("runs", FILTERS[filter], wanted);
    if (filter !== chosen) return;
    latest = found;
    draw();
  }

  const onError = (error) => {
    problem.show(error);
    if (error) spinner.hidden = true;
  };
  const refresh = poll(read, { everyMs: 2000, signal, onError });
  const element = h(
    "div.page",
    h(
      "header.page-head",
      h("div", h("h1", "Runs"), h("p.muted", "Every agent at work, and how it is getting on.")),
      !session.readOnly && button([icon("plus"), "Start a run"], "primary", openStart),
    ),
    h("div.toolbar", h("div.segments", { role: "group", "aria-label": "Show" }, filters), search),
    [problem.element, spinner, table, empty, note, more],
  );
  return { title: "Runs", element };
}

function row({ run, agent, parent }) {
  const cells = Object.fromEntries(Object.keys(COLUMNS).map((name) => [name, h(`td.${name}`)]));
  const [pill, line] = [healthPill(), h("div.clipped")];
  cells.name.append(h("div.clipped", runLink(run)), h("div.hint.clipped", agent, parent && " · sub-agent"));
  cells.health.append(pill.element);
  cells.doing.append(line);
  return {
    element: h("tr", Object.values(cells)),
    update(status) {
      const { usage } = status;
      pill.update(status);
      setText(line, readable(doing(status)));
      line.title = line.textContent;
      setText(cells.tokens, compact(usage.input_tokens + usage.output_tokens));
      setText(cells.cost, money(usage.cost_usd));
      setText(cells.updated, ago(status.updated_at));
    },
  };
}
