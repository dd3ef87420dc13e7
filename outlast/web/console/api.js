// The HTTP API. Addresses are relative, so the console works under whatever prefix it is mounted at.

import { parse } from "./json.js";
import { session } from "./session.js";

const READ_TIMEOUT_MS = 60_000;
const POST_TIMEOUT_MS = 20_000;
const SLOW_UPLOAD_CHARS_PER_MS = 50;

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
  const given = Object.entries(query).filter(([, value]) => value !== "");
  const pairs = given.flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, each]));
  const address = `v1/${path}${pairs.length ? `?${new URLSearchParams(pairs)}` : ""}`;
  const all = { ...options, cache: "no-store", headers: { Authorization: `Bearer ${token}`, ...headers } };
  const response = await fetch(address, all).catch(({ name }) => {
    throw new ApiError(0, name === "TimeoutError" ? "The server has not answered." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && token === session.token) dispatchEvent(new Event("signed-out"));
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error?.message ?? `The server answered with error ${response.status}.`);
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

/** Up to `wanted` runs, over as many pages as that takes, with all else that the first page has. */
export async function list(path, query, wanted) {
  const items = new Map(); // A run that moves in the order may be on two pages.
  let [page, first] = [null, null];
  do {
    page = await get(path, { ...query, after: page?.next, limit: Math.min(wanted - items.size, 500) });
    first ??= page;
    for (const status of page.items) items.set(status.run, status);
  } while (page.next && items.size < wanted);
  return { ...first, items: [...items.values()], hasMore: Boolean(page.next) };
}

export async function post(path, fields, key, query = {}) {
  const given = Object.entries({ ...fields, by: session.name }).filter(([, value]) => value !== "");
  const body = JSON.stringify(Object.fromEntries(given));
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  const signal = AbortSignal.timeout(Math.round(POST_TIMEOUT_MS + body.length / SLOW_UPLOAD_CHARS_PER_MS));
  try {
    return await json(request(path, query, { method: "POST", headers, body, signal }));
  } catch (error) {
    if (error.isPassing) error.message += " It is safe to try again: it will not be done twice.";
    throw error;
  }
}

/** Resolves once the command is saved, even if the server's answer was lost. The run's page shows what comes of it. */
export async function command(run, name, fields, key) {
  try {
    await post(runPath(run, name), fields, key);
  } catch (error) {
    const fate = error.isPassing && (await get(runPath(run, `commands/${key}`)).catch(() => null));
    if (!["saved", "applied"].includes(fate?.state)) throw error;
  }
}

export const blobOf = async (run, name) => (await request(runPath(run, `blobs/${name}`))).blob();
