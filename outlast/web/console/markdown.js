// A model's reply, as Markdown. markdown-it parses it and this file makes the elements, so no text is ever read as HTML.

import { h } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";
import { readable } from "./visible.js";

// A reference's definition is not shown, so it could hide text.
const parser = new MarkdownIt({ html: false, breaks: true }).disable("reference");
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address.trim());

/** Returns a function that shows a text in `element`. A block that has not changed is left alone as the text grows. */
export function markdownIn(element) {
  let sources = [];
  return (text) => {
    const blocks = [];
    for (const token of parser.parse(text, {})) {
      if (!token.level && token.nesting >= 0) blocks.push([]);
      blocks.at(-1).push(token);
    }
    const lines = text.split(/\r\n?|\n/);
    const latest = blocks.map(([{ map }]) => lines.slice(...map).join("\n"));
    let same = 0;
    while (same < latest.length && latest[same] === sources[same]) same++;
    while (element.children.length > same) element.lastElementChild.remove();
    for (const block of blocks.slice(same)) build(element, block);
    sources = latest;
  };
}

function build(container, tokens) {
  const open = [container];
  for (const token of tokens.filter((each) => !each.hidden)) {
    if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(open.at(-1), token.children);
    else if (!token.nesting) open.at(-1).append(leaf(token));
    else {
      const made = opened(token);
      open.at(-1).append(token.tag === "table" ? h("div.table", { tabindex: 0 }, made) : made);
      open.push(made);
    }
  }
}

function opened(token) {
  const { tag } = token;
  if (tag === "a") return link(token.attrGet("href"));
  if (/^h\d$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, { dir: "auto" }); // The page has the first two.
  const made = h(tag, { start: token.attrGet("start"), dir: ["p", "ul", "ol"].includes(tag) && "auto" });
  made.style.textAlign = token.attrGet("style")?.split(":")[1] ?? "";
  return made;
}

function leaf(token) {
  const text = readable(token.content);
  switch (token.type) {
    case "fence":
    case "code_block":
      return h("pre.block", h("code", text.replace(/\n$/, "")));
    case "code_inline":
      return h("code", text);
    case "softbreak":
    case "hardbreak":
      return h("br");
    case "hr":
      return h("hr");
    case "image": // Loading it would tell its host what the address holds, with nobody having clicked.
      return link(token.attrGet("src"), `Image${text && `: ${text}`}`);
    default:
      return text;
  }
}

const link = (href, text) => h("a", { href: href || null, title: href, target: "_blank", rel: "noreferrer" }, text);
