// The browser's storage. Two consoles may be mounted on one origin, so each has keys of its own.

/** Reads a value, or with `value` writes it. An empty one removes the key. */
export function stored(area, name, value) {
  const key = `outlast:${location.pathname}:${name}`;
  try {
    if (value === undefined) return window[area].getItem(key);
    window[area].removeItem(key);
    if (value) window[area].setItem(key, value);
  } catch {
    // The browser's settings forbid storage, or it is full. The value then lasts as long as the page.
  }
  return null;
}
