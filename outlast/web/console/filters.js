// The search and the filters of a list. They are kept in the address, so that it can be shared and gone back to.

import { button } from "./commands.js";
import { fill, h, redrawing } from "./dom.js";
import { capital, number } from "./format.js";
import { icon } from "./icons.js";
import { readable } from "./visible.js";

const TYPING_MS = 150;

/** `query` is what the address holds. `onChange` is called once `chosen` has changed. */
export function filters(query, signal, onChange) {
  const [chosen, views] = [Object.fromEntries(query), []];

  function choose(changes) {
    if (signal.aborted) return;
    Object.assign(chosen, changes);
    const kept = new URLSearchParams(Object.entries(chosen).filter(([, value]) => value));
    history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${kept.size ? `?${kept}` : ""}`);
    for (const draw of views) draw();
    onChange();
  }

  function follow(draw) {
    views.push(draw);
    draw();
  }

  function searchBox(label) {
    const box = h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 500 });
    let timer = 0;
    box.value = chosen.search ?? "";
    box.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(() => choose({ search: box.value.trim() }), TYPING_MS);
    });
    return box;
  }

  /** A menu of the values in `counts`, each with its count. Choosing one also makes the changes in `also`. */
  function menu(name, label, anything, { wordFor = capital, also = {} } = {}) {
    const element = h("select", { "aria-label": label, onchange: () => choose({ ...also, [name]: element.value }) });
    let counts = {};
    const option = ([value, count]) => h("option", { value }, `${wordFor(value)} (${number(count)})`);
    const drawOptions = redrawing(element, (pairs) => [h("option", { value: "" }, anything), pairs.map(option)]);
    const draw = () => {
      drawOptions(Object.entries({ ...(chosen[name] && { [chosen[name]]: 0 }), ...counts }).sort());
      element.value = chosen[name] ?? "";
    };
    follow(draw);
    return {
      element,
      update(latest) {
        counts = latest;
        if (!element.matches(":focus") || element.length < 2) draw(); // Refilling it would close it.
      },
    };
  }

  /** The label that the list is narrowed to, as a button that widens it again. */
  function chosenLabel() {
    const element = h("span.chosen-label");
    const remove = () => choose({ label: "" });
    const name = () => ({ "aria-label": `Remove the filter ${chosen.label}` });
    follow(() =>
      fill(element, chosen.label && button([readable(chosen.label), icon("cross")], "small", remove, name())),
    );
    return element;
  }

  const isNarrowed = () => Object.values(chosen).some(Boolean);
  return { chosen, choose, follow, searchBox, menu, chosenLabel, isNarrowed };
}

/** A run's labels. Each is a link to the list at `address`, narrowed to that label. */
export const labelLinks = (labels, address) =>
  Object.entries(labels).map((pair) => {
    const label = pair.join("=");
    return h("a.tag.label.clipped", { href: `${address}?${new URLSearchParams({ label })}` }, readable(label));
  });
