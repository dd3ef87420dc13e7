// The filter on when a run last changed: a few usual spans, or two times of the person's own.

import { h } from "./dom.js";

const SPANS = {
  "Any time": ["", ""],
  "In the last hour": ["1h", ""],
  "In the last day": ["1d", ""],
  "In the last week": ["7d", ""],
  "Over a week ago": ["", "7d"],
};
const BETWEEN = "Between…";

/** A field shows local time with no zone, and the server is given UTC. */
function asLocal(text) {
  const at = /^\d{4}-/.test(text ?? "") ? new Date(text) : NaN;
  return isNaN(at) ? "" : new Date(at - at.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

export function timeFilter({ chosen, choose }) {
  const isChosen = ([since, before]) => since === (chosen.since ?? "") && before === (chosen.before ?? "");
  const menu = h(
    "select",
    { "aria-label": "Last changed" },
    [...Object.keys(SPANS), BETWEEN].map((each) => h("option", each)),
  );
  const fields = Object.entries({ since: "Changed since", before: "Changed before" }).map(([name, label]) => {
    const onchange = () => choose({ [name]: input.value && new Date(input.value).toISOString() });
    const input = h("input", { type: "datetime-local", "aria-label": label, value: asLocal(chosen[name]), onchange });
    return input;
  });
  const showFields = () => fields.forEach((each) => (each.hidden = menu.value !== BETWEEN));
  menu.value = Object.keys(SPANS).find((each) => isChosen(SPANS[each])) ?? BETWEEN;
  menu.addEventListener("change", () => {
    const [since, before] = SPANS[menu.value] ?? ["", ""];
    for (const each of fields) each.value = "";
    showFields();
    choose({ since, before });
  });
  showFields();
  return [menu, fields];
}
