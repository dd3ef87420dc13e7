// An uncertain activity of a user's own workflow, as a request in the inbox.

import { get } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { parse } from "./json.js";
import { facts } from "./parts.js";
import { proposal } from "./proposal.js";
import { readable, spelt } from "./visible.js";
import { MAY_STILL_ACT, RECEIPT_REASONS } from "./wording.js";
import { reasonOf } from "./words.js";

/** Gives a receipt the shape of a run with one request. */
export function asStatus(receipt) {
  const { id, name, workflow, started_at } = receipt;
  const pending = { ...receipt, kind: "receipt", call: id, tool: name, asked_at: started_at };
  return { run: workflow, created_at: "", labels: {}, pending: [pending] };
}

export const workflowLink = ({ workflow, link }) => [
  "Workflow ",
  /^https?:\/\//i.test(link)
    ? h("a", { href: link, target: "_blank", rel: "noreferrer" }, readable(workflow))
    : readable(workflow),
];

function resultOf(text) {
  try {
    return text.trim() ? parse(text) : null;
  } catch {
    throw new Error('The result must be JSON, such as {"id": 7}, or "text" with its quotes.');
  }
}

const verdict =
  (outcome) =>
  (_, why, { result }) => ["resolve", { outcome, why, result: outcome === "done" ? resultOf(result) : null }];

export const RECEIPT = {
  look: ["warning", "bad"],
  title: ({ name }) => ["Did ", h("code", spelt(name)), " take effect?"],
  body: (receipt) => [
    h(
      "p",
      `It was started, but ${RECEIPT_REASONS[receipt.reason] ?? reasonOf(receipt.reason)} before it reported back.`,
    ),
    receipt.may_still_act && h("p.notice.warn", MAY_STILL_ACT),
    proposal(receipt),
    facts([
      ["Started", `${moment(receipt.started_at)}, on ${receipt.worker}`],
      ["Key", readable(receipt.key ?? "")],
      ["Error", readable(receipt.detail)],
    ]),
  ],
  result: "What it returned, as JSON, if it took effect",
  note: "What you found (optional)",
  hint: "The workflow is told this only if the call did not take effect.",
  path: ({ id }) => `receipts/${id}/resolve`,
  readFate,
  choices: [
    ["It took effect", "", verdict("done")],
    ["It did not", "", verdict("failed")],
    ["Run it again", "danger", verdict("retry")],
  ],
};

async function readFate(_, { id }, sent) {
  const { settled } = await get(`receipts/${id}`);
  if (!settled) return { state: "open" };
  const isBeaten = sent.length > 0 && !sent.some(({ key }) => key === settled.command);
  return { ...settled, state: "decided", decision: settled.verdict, outcome: null, isBeaten };
}
