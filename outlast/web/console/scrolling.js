// Keeps a growing list scrolled to its end, until the person scrolls up or opens something in it.

import { button } from "./commands.js";
import { icon } from "./icons.js";

const NEAR_END_PX = 40;
const SETTLE_MS = 150;

/** `onChange` is called when `isFollowing` has changed. */
export function keepAtEnd(scroller, content, signal, onChange) {
  let [lastTop, isOpening] = [0, false];
  const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  const end = {
    isFollowing: true,
    button: button([icon("down"), "Latest"], "small.latest", () => end.go(), { hidden: true }),
    leave: () => set(false),
    go() {
      if (document.activeElement === end.button) scroller.focus({ preventScroll: true });
      set(true);
      scroll();
    },
  };

  function set(isFollowing) {
    if (isFollowing === end.isFollowing) return;
    end.isFollowing = end.button.hidden = isFollowing;
    onChange();
  }

  function scroll() {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  // Growth also causes scroll events, so only a move upwards counts as leaving.
  scroller.addEventListener("scroll", () => {
    if (isAtEnd()) set(true);
    else if (scroller.scrollTop < lastTop) set(false);
    lastTop = scroller.scrollTop;
  });
  content.addEventListener("click", (event) => {
    if (!event.target.closest("summary, .rest")) return;
    isOpening = true;
    setTimeout(() => {
      isOpening = false;
      set(isAtEnd());
    }, SETTLE_MS);
  });
  const sizes = new ResizeObserver(() => {
    if (end.isFollowing && !isOpening) scroll();
    else if (scroller.clientHeight && isAtEnd()) set(true);
  });
  for (const each of [content, scroller]) sizes.observe(each);
  signal.addEventListener("abort", () => sizes.disconnect());
  return end;
}
