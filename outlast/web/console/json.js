// Reading JSON without changing it.

/** An integer past 2^53, such as an account's number in a call's arguments, keeps its digits. */
export function parse(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  const keep = (_, value, context) => (isRounded(value) ? JSON.rawJSON(context.source) : value);
  return JSON.parse(text, JSON.rawJSON && /\d{16}/.test(text) ? keep : undefined);
}
