// Attaching files to a message: by a button, or by pasting or dropping them into its box.

import { button } from "./commands.js";
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { readable } from "./visible.js";

const MAX_MIB = 16;

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Remove it, or attach it again.`));
    reader.readAsDataURL(file);
  });
}

/** `files` holds those that are chosen, and is changed in place. `onProblem` gets an error, or null. */
export function filePicker(box, onProblem, files = []) {
  const chosen = h("span.attachments");
  const input = h("input", { type: "file", multiple: true, hidden: true, onchange: () => add(input.files) });

  function add(more) {
    const bytes = [...files, ...more].reduce((sum, file) => sum + file.size, 0);
    const isTooLarge = bytes > MAX_MIB * 2 ** 20;
    const advice = "Put the file in the workspace and name it instead.";
    onProblem(isTooLarge ? new Error(`A message may hold ${MAX_MIB} MiB with its files. ${advice}`) : null);
    if (!isTooLarge) files.push(...more);
    input.value = "";
    draw();
  }

  function remove(gone) {
    files.splice(0, files.length, ...files.filter((file) => !gone.includes(file)));
    draw();
  }

  function draw() {
    const chip = (file) => {
      const label = [h("span.clipped", readable(file.name)), icon("cross")];
      return button(label, "small", () => remove([file]), { "aria-label": `Remove ${file.name}` });
    };
    fill(chosen, files.map(chip));
  }

  function take(event) {
    const { files: given } = event.clipboardData ?? event.dataTransfer;
    if (!given.length) return;
    event.preventDefault();
    add(given);
  }

  for (const type of ["paste", "drop"]) box.addEventListener(type, take);
  draw();
  const encode = async (file) => ({ name: file.name, media_type: file.type || undefined, data: await base64Of(file) });
  return {
    button: [
      button(icon("clip"), "attach", () => input.click(), { "aria-label": "Attach a file", title: "Attach a file" }),
      input,
    ],
    chosen,
    remove,
    intent: () => files.map(({ name, size, lastModified }) => [name, size, lastModified]),
    encoded: () => Promise.all(files.map(encode)),
  };
}
