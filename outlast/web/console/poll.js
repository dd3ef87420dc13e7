// Asking the server again and again, and saying so when it does not answer.

import { h, setText } from "./dom.js";

const HIDDEN_MS = 15_000;
const failing = new Map();

export const connectionBanner = h("p.banner.warn", { role: "status" });

/** `source` is anything that keeps trying. Report null when it has succeeded or stopped. */
export function reportConnection(source, error) {
  if (error) failing.set(source, error);
  else failing.delete(source);
  const [first] = failing.values();
  setText(connectionBanner, first ? `Reconnecting… ${first.message} What you see may be out of date.` : "");
}

/**
 * Calls `work` now, and `everyMs` after each call ends, until `signal` aborts. A slow server is asked less often.
 * `onError` gets the errors that will not pass by themselves. Returns a function that brings the next call forward.
 */
export function poll(work, { everyMs, signal, onError }) {
  let [timer, isRunning, isWanted, notBefore] = [0, false, false, 0];
  let waitMs = everyMs;

  async function run() {
    if (signal.aborted) return;
    [isRunning, isWanted] = [true, false];
    const startedAt = performance.now();
    const error = await work().then(
      () => null,
      (error) => error,
    );
    isRunning = false;
    if (signal.aborted) return;
    if (error && error.status === undefined) reportError(error);
    reportConnection(run, error?.isPassing ? error : null);
    onError?.(error?.isPassing ? null : error);
    const restMs = Math.min(Math.max(2 * (performance.now() - startedAt), everyMs / 5), 5 * everyMs);
    notBefore = performance.now() + restMs;
    waitMs = Math.min(waitMs * 1.5, everyMs);
    timer = setTimeout(run, isWanted ? restMs : Math.max(document.hidden ? HIDDEN_MS : waitMs, restMs));
  }

  function soon() {
    [isWanted, waitMs] = [true, everyMs / 8]; // One change is often followed by another.
    if (isRunning) return;
    clearTimeout(timer);
    timer = setTimeout(run, notBefore - performance.now());
  }

  document.addEventListener("visibilitychange", () => document.hidden || soon(), { signal });
  signal.addEventListener("abort", () => reportConnection(run, null));
  run();
  return soon;
}
