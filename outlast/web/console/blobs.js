// What the log names and does not hold: images, files, and the whole of an output that is shown cut.

import { blobOf } from "./api.js";
import { button, sender } from "./commands.js";
import { openDialog } from "./dialog.js";
import { fill, h, setText } from "./dom.js";
import { number } from "./format.js";
import { icon } from "./icons.js";
import { loading, problemLine } from "./parts.js";
import { coloured } from "./terminal.js";
import { readable } from "./visible.js";

// No SVG, which can hold scripts.
const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const PAGE_CHARS = 50_000;

function save(bytes, name) {
  const href = URL.createObjectURL(bytes);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function picture(bytes, type) {
  const src = URL.createObjectURL(new Blob([bytes], { type }));
  const release = () => URL.revokeObjectURL(src);
  return h("img", { src, alt: "An attached image", onload: release, onerror: release });
}

/** The images and files of a message or an outcome. An image's name is its media type. */
export function attachments(run, { attachments: names, attachment_blobs: blobs }) {
  const view = (name, at) => {
    if (!blobs?.[at]) return h("span.tag", readable(name));
    return IMAGES.includes(name) ? image(run, blobs[at], name) : file(run, blobs[at], name);
  };
  return names?.length > 0 && h("div.attachments", names.map(view));
}

function image(run, blob, type) {
  const element = h("div.image", loading());
  const show = (bytes) => {
    const download = button("Download", "small", () => save(bytes, type.replace("/", ".")));
    const enlarge = () =>
      openDialog({ title: "Image", body: [picture(bytes, type), download], dismiss: "Close", isWide: true });
    fill(element, button(picture(bytes, type), "quiet", enlarge, { "aria-label": "Enlarge the image" }));
  };
  blobOf(run, blob).then(show, (error) => fill(element, h("p.notice.bad", error.message)));
  return element;
}

function file(run, blob, name) {
  const problem = problemLine();
  const download = () => send("", async () => save(await blobOf(run, blob), name));
  const element = h(
    "div",
    button([icon("down"), h("span.clipped", readable(name))], "small", download),
    problem.element,
  );
  const send = sender(element, problem);
  return element;
}

/** Shows a long text a page at a time, since laying out 64 MiB would freeze the browser. */
export async function openText(title, run, blob) {
  const body = h("div.stack", loading());
  const dialog = openDialog({ title, body, dismiss: "Close", isWide: true });
  try {
    const bytes = await blobOf(run, blob);
    fill(
      body,
      pager(await bytes.text(), () => save(bytes, "output.txt")),
    );
  } catch (error) {
    fill(body);
    dialog.problem.show(error);
  }
}

function pager(text, download) {
  let [start, found] = [0, -1];
  const [page, place] = [h("pre.block.output", { tabindex: 0, "aria-label": "Text" }), h("p.hint", { role: "status" })];
  const search = h("input", {
    type: "search",
    placeholder: "Find, with Enter",
    "aria-label": "Find in the whole text",
  });
  const [previous, next] = [-1, 1].map((way) =>
    button(way < 0 ? "Previous" : "Next", "small", () => show(start + way * PAGE_CHARS)),
  );

  function show(from, [at, length] = [0, 0]) {
    start = Math.max(from, 0);
    const end = Math.min(start + PAGE_CHARS, text.length);
    const mark = length > 0 && h("mark", readable(text.slice(at, at + length)));
    if (mark) fill(page, coloured(text.slice(start, at)), mark, coloured(text.slice(at + length, end)));
    else fill(page, coloured(text.slice(start, end)));
    page.scrollTop = 0;
    if (mark) mark.scrollIntoView({ block: "center" });
    [previous.disabled, next.disabled] = [!start, end === text.length];
    setText(place, `Characters ${number(start + 1)} to ${number(end)} of ${number(text.length)}`);
  }

  search.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !search.value) return;
    event.preventDefault();
    const later = text.indexOf(search.value, found + 1);
    found = later < 0 ? text.indexOf(search.value) : later;
    if (found < 0) setText(place, "That is nowhere in the text. Capitals count.");
    else show(found - (found % PAGE_CHARS), [found, search.value.length]);
  });
  show(0);
  return [h("div.actions.pager", search, previous, next, button("Download", "small", download)), place, page];
}
