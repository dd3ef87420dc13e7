// A button that has just moved, appeared or changed its meaning takes no click, since that was aimed at something else.

import { announce } from "./dom.js";

const SETTLE_MS = 1500;
// A page may scroll itself a frame or two after its content has changed.
const AFTERMATH_MS = 300;

const watched = new Map();
const heights = new WeakMap();
let [frames, timer, typing] = [0, 0, { at: -Infinity, card: null }];

/** Guards `button`. Unless `isSudden`, it may be pressed as soon as it is first shown. */
export function steady(button, isSudden = false) {
  const seen = { place: null, movedAt: -Infinity, isSudden, wasPressedEarly: false };
  const isUnsettled = () => (look(), performance.now() - seen.movedAt < SETTLE_MS);
  watched.set(button, seen);
  button.addEventListener("pointerdown", () => (seen.wasPressedEarly = isUnsettled()));
  const refuse = (event) => {
    // A key presses the button that has the focus, wherever that is.
    if (!event.detail || !(seen.wasPressedEarly || isUnsettled())) return;
    event.stopImmediatePropagation();
    announce("That button had just moved, so the click was ignored.");
  };
  button.addEventListener("click", refuse, { capture: true });
  return button;
}

/** For a button that now does something else, or to something else. */
export function unsettle(button) {
  if (watched.get(button)?.place) watched.get(button).movedAt = performance.now();
  lookSoon();
}

function reshapedAt(scroller, now) {
  const { height = scroller.scrollHeight, at = -Infinity } = heights.get(scroller) ?? {};
  heights.set(scroller, { height: scroller.scrollHeight, at: height === scroller.scrollHeight ? at : now });
  return heights.get(scroller).at;
}

function hasMoved(button, seen, now) {
  const [box, scroller] = [button.getBoundingClientRect(), button.closest(".transcript, main")];
  const [was, isReshaped] = [seen.place, now - reshapedAt(scroller, now) < AFTERMATH_MS];
  seen.place = box.width ? { left: box.left, top: box.top, inPage: box.top + scroller.scrollTop } : null;
  if (!seen.place) return false;
  if (!was) return seen.isSudden;
  const differs = (name) => Math.abs(seen.place[name] - was[name]) > 2;
  // A person expects the moves that come from their own scrolling, and from typing in the same card.
  if (now - typing.at < AFTERMATH_MS && typing.card?.contains(button)) return false;
  return differs("left") || (differs("top") && (differs("inPage") || isReshaped));
}

function look() {
  const now = performance.now();
  for (const [button, seen] of watched) {
    if (!button.isConnected) {
      if (seen.wasShown) watched.delete(button);
    } else if (hasMoved(button, seen, now)) seen.movedAt = now;
    seen.wasShown ||= button.isConnected;
  }
  let isAnyUnsettled = false;
  for (const [button, { movedAt }] of watched) {
    const state = now - movedAt < SETTLE_MS ? "true" : null;
    if (button.ariaDisabled !== state) button.ariaDisabled = state;
    isAnyUnsettled ||= Boolean(state);
  }
  clearTimeout(timer);
  if (isAnyUnsettled) timer = setTimeout(look, 100);
}

function lookSoon() {
  const each = () => {
    look();
    if (--frames) requestAnimationFrame(each);
  };
  if (!frames && watched.size) requestAnimationFrame(each);
  if (frames || watched.size) frames = 2;
}

const changes = { subtree: true, childList: true, characterData: true, attributeFilter: ["class", "hidden", "open"] };
new MutationObserver(lookSoon).observe(document.documentElement, changes);
for (const type of ["scroll", "resize", "load"]) addEventListener(type, lookSoon, { capture: true });
addEventListener("input", ({ target }) => {
  typing = { at: performance.now(), card: target.closest("article") };
  lookSoon();
});
