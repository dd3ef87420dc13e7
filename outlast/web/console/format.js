// Numbers and times, as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "m"],
  [1, "s"],
];

export const number = (value) => value.toLocaleString("en");
export const compact = (value) => COMPACT.format(value);
export const count = (amount, noun, plural = `${noun}s`) => `${number(amount)} ${amount === 1 ? noun : plural}`;
export const clock = (at) => CLOCK.format(new Date(at));
export const moment = (at) => MOMENT.format(new Date(at));
export const until = (at) => (at ? `until ${moment(at)}` : "with no deadline");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text.trim()).replace(/([^.?!])$/, "$1.");

/** A cost of 0 means that the model's price is not known. */
export const money = (usd) => (!usd ? "–" : usd < 0.01 ? "< $0.01" : `$${usd.toFixed(2)}`);

export function duration(ms) {
  const seconds = Math.floor(Math.max(ms, 0) / 1000);
  const at = UNITS.findIndex(([size]) => seconds >= size);
  if (at < 0 || at === UNITS.length - 1) return `${seconds}s`;
  const [[size, unit], [smallSize, smallUnit]] = UNITS.slice(at);
  const rest = Math.floor((seconds % size) / smallSize);
  return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${smallUnit}` : ""}`;
}

export function ago(at) {
  const ms = Date.now() - new Date(at);
  return !at ? "" : ms < 60_000 ? "just now" : `${duration(ms).split(" ")[0]} ago`;
}

export function oneLine(text, maxChars = 200) {
  const line = text
    .slice(0, maxChars * 4)
    .replace(/\s+/g, " ")
    .trim();
  return line.length > maxChars ? `${line.slice(0, maxChars - 1)}…` : line;
}
