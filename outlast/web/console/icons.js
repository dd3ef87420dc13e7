// Line icons on a 16 by 16 grid. Words always stand beside them, so screen readers skip them.

const SVG = "http://www.w3.org/2000/svg";
const RING = "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0z";
const PATHS = {
  check: "M3 8.5l3.2 3.2L13 4.8",
  cross: "M4 4l8 8M12 4l-8 8",
  chevron: "M6 4l4 4-4 4",
  down: "M8 3v10M4 9l4 4 4-4",
  plus: "M8 3v10M3 8h10",
  dash: "M4 8h8",
  busy: "M14 8a6 6 0 1 1-6-6",
  clock: `${RING}M8 5v3.2l2 1.3`,
  warning: "M8 2.2l6.3 11H1.7zM8 6.5v3M8 11.4v.1",
  shield: "M8 1.8l5.2 1.9v4c0 3.2-2.1 5.4-5.2 6.5-3.1-1.1-5.2-3.3-5.2-6.5v-4zM5.8 8l1.6 1.6 2.9-3",
  question: `${RING}M6.3 6.4A1.7 1.7 0 1 1 8 8.2v.6M8 11v.1`,
  eye: "M1.5 8S4 3.5 8 3.5 14.5 8 14.5 8 12 12.5 8 12.5 1.5 8 1.5 8zM9.8 8a1.8 1.8 0 1 1-3.6 0 1.8 1.8 0 0 1 3.6 0z",
  gauge: "M3 12.5a6 6 0 1 1 10 0M8 9.5l2.5-3.5",
  inbox: "M2 9l1.8-5.5h8.4L14 9v4H2zM2 9h3.5l1 1.8h3l1-1.8H14",
  person: "M10.6 5.2a2.6 2.6 0 1 1-5.2 0 2.6 2.6 0 0 1 5.2 0zM3 13.8a5 3.6 0 0 1 10 0",
  back: "M5.5 3L2.5 6l3 3M2.5 6h7a3.5 3.5 0 0 1 0 7H7",
  clip: "M12.8 7.6l-4.9 4.9a3.1 3.1 0 0 1-4.4-4.4l5-5a2.1 2.1 0 0 1 3 3l-5 4.9a1 1 0 0 1-1.5-1.4L9.5 5",
  outside: "M6.5 3.5h-3v9h9v-3M9.5 2.5h4v4M13.5 2.5L8 8",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", `icon-${name}`);
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", PATHS[name]);
  return svg;
}
