// The browser's storage. Two consoles may be mounted on one origin, so each has keys of its own.

const keyOf = (name) => `outlast:${location.pathname}:${name}`;

/** Reads a value, or with `value` writes it. An empty one removes the key. */
export function stored(area, name, value) {
  try {
    if (value === undefined) return window[area].getItem(keyOf(name));
    window[area].removeItem(keyOf(name)); // If the new value does not fit, the old one must not come back.
    if (value) window[area].setItem(keyOf(name), value);
  } catch {
    // The browser's settings forbid storage, or it is full. The value then lasts as long as the page.
  }
  return null;
}

export function removeAll(area, prefix) {
  try {
    for (const key of Object.keys(window[area])) if (key.startsWith(keyOf(prefix))) window[area].removeItem(key);
  } catch {
    // Storage is forbidden, so it holds nothing.
  }
}
