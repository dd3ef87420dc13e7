// Runs, steps and calls in plain words. The server makes wording.js from `client/wording.py`.

import { capital, duration, number, oneLine } from "./format.js";
import { HEALTH, REASONS } from "./wording.js";

const TONES = {
  good: [HEALTH.STARTING, HEALTH.WORKING],
  warn: [HEALTH.NEEDS_INPUT, HEALTH.NEEDS_APPROVAL, HEALTH.UNCERTAIN],
  plain: [HEALTH.COMPLETE, HEALTH.INTERRUPTED, HEALTH.CANCELLED],
};

export const SETTLED = {
  done: "settled as done",
  failed: "settled as failed",
  retry: "sent again",
  unknown: "left unknown",
};
const OWN_WORDS = {
  "limit extended": "The limit was raised",
  "limit withdrawn": "The wait at the limit was ended",
  "pause withdrawn": "The pause was ended",
  "question denied": "Declined",
  "review approved": "The review was passed",
  "review denied": "Changes were asked for",
  "review answered": "Changes were asked for",
  "review withdrawn": "The review was withdrawn",
};

export const ENDED = ["complete", "interrupted", "error", "cancelled"];

export const reasonOf = (reason) => REASONS[reason] ?? reason?.replaceAll("_", " ") ?? "";

export const decisionOf = (kind, decision) =>
  OWN_WORDS[`${kind} ${decision}`] ?? capital(SETTLED[decision] ?? decision);

export const toneOf = ({ word, is_wrong }) =>
  is_wrong ? "bad" : (Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "info");

export function gistOf(args) {
  if (args === null || typeof args !== "object") return oneLine(args ?? "");
  const named = ["command", "pattern", "path"].find((name) => name in args);
  const pairs = () => Object.entries(args).map(([name, value]) => `${name}: ${asText(value)}`);
  return oneLine(named ? asText(args[named]) : pairs().join(", "));
}

export const asText = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));

export const callLabel = (call) => [call.tool, gistOf(call.arguments)].filter(Boolean).join(" ");

export function progressOf({ current, total, units, elapsed_ms }) {
  const amount = (current || total) && `${number(current)}${total ? ` of ${number(total)}` : ""} ${units}`;
  return [amount, elapsed_ms >= 1000 && duration(elapsed_ms)].filter(Boolean).join(" · ");
}

export const withoutSetting = (detail = "") => detail.replace(/, and has reached its `\w+`/, "");

/** One line on what a run is at. */
export function doing({ health, pending: [first] }) {
  if (health.is_wrong && health.reason) return health.reason;
  if (health.word !== HEALTH.NEEDS_INPUT || !first) return health.doing;
  return oneLine(first.kind === "limit" ? `At a limit. ${withoutSetting(first.detail)}` : (first.detail ?? ""));
}
