// Folds a stretch of a run's log into the rows of its transcript. The stretch may begin anywhere, even mid-step.

import { capital, count, duration, money, sentence } from "./format.js";
import { callLabel, gistOf, reasonOf } from "./words.js";

const DECISIONS = {
  done: "settled as done",
  failed: "settled as failed",
  retry: "sent again",
  unknown: "left unknown",
};
const OWN_WORDS = {
  "limit extended": "The limit was raised",
  "limit withdrawn": "The wait at the limit was ended",
  "pause withdrawn": "The pause was ended",
  "review approved": "The review was passed",
  "review denied": "Changes were asked for",
  "review answered": "Changes were asked for",
  "review withdrawn": "The review was withdrawn",
};
const AFTER_RESTORE = "Paused at that checkpoint. Resume the run, or send it a message.";
const USUAL_WAYS_IN = ["turn", "replied", "chosen"];

/** `streamed` holds the text so far of each reply that is under way, by step. */
export function rowsOf(events, streamed) {
  const [rows, asked] = [new Map(), new Map()];
  for (const event of events) {
    const isChilds = Boolean(event.thread);
    const add = (key, row) => rows.set(key, { ...rows.get(key), key, isChilds, ...row });
    const say = (tone, text) => add(event.seq, { kind: "note", tone, text });
    const request = asked.get(event.call);
    if (event.type === "input.resolved" && request?.kind === "question") {
      add(request.seq, { kind: "reply", text: request.detail ?? "" });
    }
    event.messages?.forEach((said, at) => add(`${event.seq}.${at}`, { kind: "said", said, at: event.at }));

    if (event.type === "step.started" || event.type === "step.ended") {
      const part = event.type === "step.started" ? { start: event } : { end: event };
      if (event.tool) {
        if (request?.kind !== "question") add(event.step, { kind: "call", ...part });
      } else if (event.kind === "model_call") {
        const text = part.end ? (event.text ?? event.partial?.text) : streamed.get(event.step);
        add(event.step, { kind: "reply", text: text ?? "", isOpen: !part.end });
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
      if (event.kind === "uncertain" && rows.has(event.step)) add(event.step, { verdict: DECISIONS[event.decision] });
      if (!event.messages?.length && event.by !== "--yes") say("decision", decided(event, request));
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
      add(event.seq, { kind: "rule", text: restored(event), isMarked: true });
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

function decided(event, request) {
  const decision = OWN_WORDS[`${event.kind} ${event.decision}`] ?? capital(DECISIONS[event.decision] ?? event.decision);
  const who = event.by === "always" ? " in advance" : by(event);
  if (event.arguments) return `${decision} with changes${who} · ${callLabel(event)}`;
  return [decision + who, event.tool && callLabel(request ?? event)].filter(Boolean).join(" · ");
}

function turnEnded(event) {
  const what = `Turn ${event.turn} ${event.status}${event.by ? ` by ${event.by}` : ""}`;
  const took = event.duration_ms >= 1000 && duration(event.duration_ms);
  return [what, took, event.usage?.cost_usd && money(event.usage.cost_usd)].filter(Boolean).join(" · ");
}

function restored(event) {
  const { restored_from, origin, write_count } = event.restored;
  const what = origin
    ? `Forked from checkpoint ${restored_from} of ${origin}`
    : `Restored to checkpoint ${restored_from}`;
  const kept = write_count && !origin ? ` · ${count(write_count, "write")} not undone` : "";
  return `${what}${by(event)}${kept}`;
}
