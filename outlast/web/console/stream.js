// A run's events as they happen. `EventSource` cannot send a token in a header, so this reads the stream itself.

import { ApiError, request, runPath } from "./api.js";
import { parse } from "./json.js";
import { reportConnection } from "./poll.js";

const RETRY_MS = [250, 1000, 2000, 4000];
// The server writes every 15 s. A sleeping laptop leaves a connection that is open and dead.
const SILENCE_MS = 45_000;
const UNSEEN_IN_STATUS = ["damaged", "internal"];

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Calls `onEvents` with each batch after `seq` number `after`, with no gap or repeat, until `signal` aborts. */
export async function follow(run, after, { onEvents, onProblem, signal }) {
  let [lastId, failures] = ["", 0];

  async function read(attempt) {
    const headers = lastId ? { "Last-Event-ID": lastId } : {};
    const response = await request(
      runPath(run, "stream"),
      { after, until: "never" },
      { headers, signal: attempt.signal },
    );
    reportConnection(signal, null);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let held = "";
    while (true) {
      const timer = setTimeout(() => attempt.abort(), SILENCE_MS);
      const { done, value } = await reader.read().finally(() => clearTimeout(timer));
      if (done) return;
      held += value;
      if (!value.includes("\n")) continue;
      const blocks = held.split("\n\n");
      held = blocks.pop();
      const frames = blocks.map(fieldsOf);
      const messages = frames.filter((frame) => frame.data && !frame.event);
      const errors = frames.filter((frame) => frame.event === "problem").map((frame) => parse(frame.data).error);
      if (messages.length) failures = 0;
      lastId = messages.at(-1)?.id ?? lastId;
      if (messages.length) onEvents(messages.map((frame) => parse(frame.data)));
      for (const error of errors) if (UNSEEN_IN_STATUS.includes(error.code)) onProblem(error);
    }
  }

  while (!signal.aborted) {
    // A browser allows six connections to a server, so tabs in the background give theirs up.
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true, signal }));
      continue;
    }
    const attempt = new AbortController();
    signal.addEventListener("abort", () => attempt.abort(), { signal: attempt.signal });
    document.addEventListener("visibilitychange", () => attempt.abort(), { signal: attempt.signal });
    await read(attempt).catch((error) => {
      if (!(error instanceof ApiError) || attempt.signal.aborted) return; // Cut off: the next try says more.
      if (error.isPassing) reportConnection(signal, error);
      else onProblem(error);
    });
    attempt.abort();
    await pause(RETRY_MS[Math.min(failures++, RETRY_MS.length - 1)]);
    if (signal.aborted || document.hidden) reportConnection(signal, null);
  }
}

function fieldsOf(frame) {
  const pairs = frame.split("\n").map((line) => /^(\w+): ?([^]*)$/.exec(line)?.slice(1));
  return Object.fromEntries(pairs.filter(Boolean));
}
