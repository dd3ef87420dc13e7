// What has become of a request and of the person's own answer to it. All of it is read from the run's log.

import { get, runPath } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";
import { runLink, whatToDo } from "./parts.js";
import { readable } from "./visible.js";
import { HEALTH } from "./wording.js";
import { decisionOf } from "./words.js";

const OUTCOMES = {
  waiting: "The call has not run yet.",
  running: "The call is running.",
  retrying: "The call was cut off, and is to be tried again.",
  unknown: "It is not known whether the call took effect.",
  completed: "The call completed.",
  failed: "The call failed.",
  interrupted: "The call was stopped.",
  denied: "The call was not run.",
  uncertain: "It is not known yet whether the call took effect.",
  asked_again: "The call was not run, and has been asked about again.",
};
const GOING_ON = ["waiting", "running", "retrying", "uncertain"];

/** `sent` lists the commands that this person has sent for the request, each as `{ key, name }`. */
export async function readFate(run, pending, sent) {
  const last = sent.at(-1);
  // The request is read second, so that it is at least as new as the command that may have settled it.
  const own = last && (await get(runPath(run, `commands/${last.key}`)));
  const id = encodeURIComponent((pending.id ?? pending.call).split("/").at(-1));
  const request = await get(runPath(pending.child ?? run, `requests/${id}`));
  // The log does not say which command withdrew a request, so a cancel's own state is read again after it.
  const mayHaveCancelled = last?.name === "cancel" && request.decision === "withdrawn";
  const hasCancelled = mayHaveCancelled && (await get(runPath(run, `commands/${last.key}`))).state === "applied";
  const isOwn = hasCancelled || sent.some(({ key }) => key === request.command);
  return {
    ...request,
    held: own?.held ?? request.held,
    isOwnCancel: isOwn && request.decision === "withdrawn",
    isBeaten: Boolean(last) && !isOwn && request.state !== "open",
    refusal: own?.reason,
  };
}

export function ifDeleted(error) {
  if (error.status === 404) return { state: "deleted" };
  throw error;
}

export const isFinal = (fate) =>
  fate.state === "deleted" || (fate.state === "decided" && !GOING_ON.includes(fate.outcome));

/** Whether the person has nothing to learn from the fate but that all went as asked. */
export const wentWell = (fate) =>
  fate.state === "decided" && !fate.isBeaten && !fate.held && !["waiting", "asked_again"].includes(fate.outcome);

export function fateView(fate, run, kind) {
  if (fate.state === "deleted") return line("plain", "dash", "It has been deleted.");
  const who = fate.by ? ` by ${readable(fate.by)}` : "";
  const decided = `${decisionOf(kind, fate.decision ?? "withdrawn")}${who}${fate.why ? `: “${readable(fate.why)}”` : ""}.`;
  const what = fate.isOwnCancel ? "The run is cancelled." : decided;
  const rest = [fate.outcome && `${OUTCOMES[fate.outcome]} `, heldBy(fate.held, run)];
  if (fate.isBeaten) {
    const first = fate.state === "saved" ? "Another is saved, and will be applied:" : "It came too late:";
    return line("bad", "warning", "Your answer was not applied.", first, " ", what, " ", rest);
  }
  if (fate.state === "saved") {
    return line(
      "warn",
      "clock",
      "Saved, but not applied yet.",
      fate.isOwnCancel ? "The run is to be cancelled." : what,
      " ",
      rest,
    );
  }
  if (fate.decision === "withdrawn" && !fate.isOwnCancel)
    return line("plain", "dash", "This no longer waits for an answer.", what);
  if (fate.decision === "denied") return line("plain", "cross", what, h("span.muted", moment(fate.at)));
  const isUneasy = fate.held || ![null, "running", "completed"].includes(fate.outcome);
  return line(isUneasy ? "warn" : "good", isUneasy ? "clock" : "check", what, rest, h("span.muted", moment(fate.at)));
}

function heldBy(held, run) {
  if (held?.word === HEALTH.PAUSED && !held.reason)
    return ["The run is paused. ", runLink(run, "Open it to resume it"), ". "];
  return held && [readable(held.reason), " ", held.fix && whatToDo(held), " "];
}

const line = (tone, mark, headline, ...rest) =>
  h(`div.fate.${tone}`, icon(mark), h("p", h("strong", headline), " ", rest));
