// Building and patching the page. A string only ever becomes a text node, so nothing here can parse markup.

/** `h("a.button.primary", { href, onclick }, ...children)`. Children that are null, false or "" are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Text that has not changed is left alone, and so is a selection in it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Returns a function that refills `element` from `draw(data)`, but only when the data has changed. */
export function redrawing(element, draw) {
  let drawn;
  return (data) => {
    const wanted = JSON.stringify(data ?? null);
    if (wanted !== drawn) fill(element, draw(data));
    drawn = wanted;
  };
}

/** Keeps one view, `{ element, update(item) }`, for each item. A view lives as long as its key is in the list. */
export function keyedList(container, keyOf, create) {
  let views = new Map();
  return (items) => {
    const earlier = views;
    views = new Map(items.map((item) => [keyOf(item), earlier.get(keyOf(item)) ?? create(item)]));
    for (const [key, view] of earlier) if (!views.has(key)) view.element.remove();
    for (const item of items) views.get(keyOf(item)).update(item);
    let place = container.firstElementChild;
    for (const { element } of views.values()) {
      // Moving an element drops its focus, so the others are moved around the one that has it.
      if (element.contains(document.activeElement)) {
        while (place !== element) {
          const passed = place;
          place = place.nextElementSibling;
          passed.remove();
        }
      }
      if (element === place) place = place.nextElementSibling;
      else container.insertBefore(element, place);
    }
  };
}

let ids = 0;
export const newId = () => `id${++ids}`;

export function field(label, control, hint) {
  const note = hint && h("p.hint", { id: newId() }, hint);
  control.id = newId();
  if (note) control.setAttribute("aria-describedby", note.id);
  return h("div.field", h("label", { for: control.id }, label), control, note);
}

export function checkbox(label) {
  const input = h("input", { type: "checkbox" });
  return { input, element: h("label.check", input, h("span", label)) };
}

export const announcer = h("div.unseen", { role: "status" });

/** Tell a screen reader of something that happened away from the focus. */
export const announce = (text) => fill(announcer, h("p", text));
