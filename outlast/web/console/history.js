// How restores and forks shape a stretch of the log: what the agent has forgotten, and where its earlier events are.

/** Splits events by run. A fork's stretch begins with events of the run that it was forked from. */
export const byRun = (events) => [...Map.groupBy(events, (event) => event.run).values()];

/** The `seq` of each event of one run that a later restore has taken out of the agent's conversation. */
export function forgottenIn(events) {
  const forgotten = new Set();
  let lastKept = Infinity;
  for (const { seq, restored } of events.toReversed()) {
    if (seq > lastKept) forgotten.add(seq);
    else if (restored && !restored.origin && !restored.kept_conversation) lastKept = restored.last_seq ?? lastKept;
  }
  return forgotten;
}

/** The run and the `seq` before which the previous events are, or null if there are none. */
export function placeBefore(events) {
  const [first] = events;
  if (!first || first.seq > 1) return first ? { run: first.run, before: first.seq } : null;
  const fork = events.find(({ run, restored }) => run === first.run && restored?.origin)?.restored;
  return fork?.last_seq ? { run: fork.origin, before: fork.last_seq + 1 } : null;
}
