// Folds a stretch of a run's log into the rows of its transcript. The stretch may begin anywhere, even mid-step.

import { count, duration, money, sentence } from "./format.js";
import { byRun, forgottenIn } from "./history.js";
import { callLabel, decisionOf, gistOf, reasonOf, SETTLED } from "./words.js";

const AFTER_RESTORE = "Paused at that checkpoint. Resume the run, or send it a message.";
const USUAL_WAYS_IN = ["turn", "replied", "chosen"];

/** `streamed` holds the text so far of each reply that is under way in `run`, by step. */
export function rowsOf(run, events, streamed) {
  return byRun(events).flatMap((own) => {
    const [isInherited, forgotten] = [own[0].run !== run, forgottenIn(own)];
    const rows = ownRows(own, streamed).filter((row) => !(isInherited && row.isOpen));
    return rows.map((row) => ({
      ...row,
      id: `${row.run} ${row.key}`,
      isInherited,
      isForgotten: forgotten.has(row.seq),
    }));
  });
}

function ownRows(events, streamed) {
  const [rows, asked, lastTry, closings] = [new Map(), new Map(), new Map(), new Set()];
  for (const event of events) {
    const { run, seq } = event;
    const add = (key, row) =>
      rows.set(key, { seq, ...rows.get(key), key, run, isChilds: Boolean(event.thread), ...row });
    const say = (tone, text) => add(event.seq, { kind: "note", tone, text });
    const request = asked.get(event.call);
    if (event.type === "input.resolved" && request?.kind === "question") {
      add(request.seq, { kind: "reply", text: request.detail ?? "" });
    }
    const canGoBack = seq > 1 && event.type !== "input.resolved";
    event.messages?.forEach((said, at) => add(`${event.seq}.${at}`, { kind: "said", said, at: event.at, canGoBack }));

    if (event.type === "step.started" || event.type === "step.ended") {
      const part = event.type === "step.started" ? { start: event } : { end: event };
      if (event.tool) {
        // When a call that was tried is given up, the log has one more step for it, which no worker carries out.
        if (part.start && !event.worker && !event.effect && lastTry.has(event.call)) closings.add(event.step);
        if (closings.has(event.step)) add(lastTry.get(event.call), { closing: part.end });
        else if (request?.kind !== "question") {
          add(event.step, { kind: "call", ...part });
          lastTry.set(event.call, event.step);
        }
      } else if (event.kind === "model_call") {
        const text = part.end ? (event.text ?? event.partial?.text) : streamed.get(event.step);
        add(event.step, { kind: "reply", text: text ?? "", isOpen: !part.end, seq });
        if (part.end && !text?.trim()) rows.delete(event.step);
      }
      if (event.kind === "harness_turn" && event.thread) {
        say(
          "plain",
          part.start
            ? ["A sub-agent began", gistOf(event.arguments)].filter(Boolean).join(" · ")
            : `The sub-agent ${event.status === "completed" ? "finished" : "stopped"}`,
        );
      } else if (!event.tool && part.end) modelEnded(event, say);
    } else if (event.type === "input.requested") {
      asked.set(event.call, event);
      if (event.kind === "pause") say("info", event.reason === "restored" ? AFTER_RESTORE : `Paused${by(event)}`);
    } else if (event.type === "input.resolved") {
      if (event.kind === "uncertain" && rows.has(event.step)) {
        add(event.step, { verdict: SETTLED[event.decision], settled: event });
      }
      if (!event.messages?.length && event.by !== "--yes")
        say("decision", decided(event, request, rows.has(event.step)));
    } else if (event.type === "wait.started") {
      const call = [...rows.values()].findLast((row) => row.start?.call === event.call);
      if (call) add(call.key, { isWaiting: true });
    } else if (event.type === "stage.entered") {
      const why = USUAL_WAYS_IN.includes(event.reason) ? "" : ` (after ${reasonOf(event.reason)})`;
      if (event.stage !== "main" || why) add(event.seq, { kind: "rule", text: `Stage: ${event.stage}${why}` });
    } else if (event.type === "turn.ended") {
      if (event.status === "failed") say("bad", `The turn failed. ${event.detail ?? sentence(reasonOf(event.reason))}`);
      else add(event.seq, { kind: "rule", text: turnEnded(event) });
    } else if (event.type === "run.restored") {
      add(event.seq, { kind: "rule", text: restored(event), restored: event.restored });
    } else if (event.type === "command.failed") {
      say("bad", `The command “${event.command_type}” was not applied: ${event.reason}.`);
    } else if (event.type === "outcome.late") {
      say("warn", `${event.tool} had been given up for lost, and has now ${event.status}.`);
    }
  }
  return [...rows.values()];
}

const by = (event) => `${event.by ? ` by ${event.by}` : ""}${event.detail ? `: “${event.detail}”` : ""}`;

function modelEnded(event, say) {
  if (event.status === "completed") {
    if (event.kind === "compaction") say("plain", `Summarised the older part of ${event.region}.`);
    else if (event.detail) say("warn", event.detail);
  } else if (event.retry_at) {
    const waitMs = new Date(event.retry_at) - new Date(event.at);
    const next = waitMs > 0 ? ` Trying again in ${duration(waitMs)}.` : "";
    say("warn", sentence(event.detail ?? reasonOf(event.reason)) + next);
  } else if (!event.detail) {
    say("warn", `The reply did not finish: ${reasonOf(event.reason)}.`); // With a detail, the turn's end tells it.
  }
}

/** A call that has a row of its own is not spelt out again. */
function decided(event, request, hasRow) {
  const decision = decisionOf(event.kind, event.decision);
  const who = event.by === "always" ? " in advance" : by(event);
  if (event.arguments) return `${decision} with changes${who} · ${callLabel(event)}`;
  return [decision + who, event.tool && (hasRow ? event.tool : callLabel(request ?? event))]
    .filter(Boolean)
    .join(" · ");
}

function turnEnded(event) {
  const what = `Turn ${event.turn} ${event.status}${event.by ? ` by ${event.by}` : ""}`;
  const took = event.duration_ms >= 1000 && duration(event.duration_ms);
  return [what, took, event.usage?.cost_usd && money(event.usage.cost_usd)].filter(Boolean).join(" · ");
}

function restored(event) {
  const { restored_from, origin, write_count } = event.restored;
  const what = origin ? `Forked from checkpoint ${restored_from}` : `Restored to checkpoint ${restored_from}`;
  const kept = write_count && !origin ? ` · ${count(write_count, "write")} not undone` : "";
  return `${what}${by(event)}${kept}`;
}
