// The HTTP API. Addresses are relative, so the console works under whatever prefix it is mounted at.

import { session } from "./session.js";

const READ_TIMEOUT_MS = 60_000;

/** `status` is 0 if the server gave no answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isPassing() {
    return this.status === 0 || this.status >= 502;
  }
}

export const runPath = (run, rest = "") => `runs/${encodeURIComponent(run)}${rest && `/${rest}`}`;

export async function request(path, query = {}, { headers, token = session.token, ...options } = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, each]));
  const address = `v1/${path}${pairs.length ? `?${new URLSearchParams(pairs)}` : ""}`;
  const all = { ...options, cache: "no-store", headers: { Authorization: `Bearer ${token}`, ...headers } };
  const response = await fetch(address, all).catch(() => {
    throw new ApiError(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && token === session.token) dispatchEvent(new Event("signed-out"));
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error?.message ?? `The server answered with error ${response.status}.`);
}

/** An integer past 2^53, such as an account's number in a call's arguments, keeps its digits. */
export function parse(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  const keep = (_, value, context) => (isRounded(value) ? JSON.rawJSON(context.source) : value);
  return JSON.parse(text, JSON.rawJSON && /\d{16}/.test(text) ? keep : undefined);
}

async function json(asking) {
  const response = await asking;
  try {
    return parse(await response.text());
  } catch {
    throw new ApiError(0, "The server's answer was cut off.");
  }
}

export const get = (path, query, options) =>
  json(request(path, query, { signal: AbortSignal.timeout(READ_TIMEOUT_MS), ...options }));

/** Up to `wanted` items of a list, over as many pages as that takes. */
export async function list(path, query, wanted) {
  const items = new Map(); // A run that moves in the order may be on two pages.
  let after = null;
  do {
    const page = await get(path, { ...query, after, limit: Math.min(wanted - items.size, 500) });
    for (const status of page.items) items.set(status.run, status);
    after = page.next;
  } while (after && items.size < wanted);
  return { items: [...items.values()], hasMore: Boolean(after) };
}

export async function post(path, fields, key) {
  const given = Object.entries({ ...fields, by: session.name || "the console" }).filter(([, value]) => value !== "");
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  try {
    return await json(request(path, {}, { method: "POST", headers, body: JSON.stringify(Object.fromEntries(given)) }));
  } catch (error) {
    if (error.isPassing) error.message += " It is safe to try again: it will not be done twice.";
    throw error;
  }
}

export const command = (run, name, fields, key) => post(runPath(run, name), fields, key);
