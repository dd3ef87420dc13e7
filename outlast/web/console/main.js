// Where the console starts: it signs the person in, then shows the page that the address names.

import { get } from "./api.js";
import { closeDialogs } from "./dialog.js";
import { fill } from "./dom.js";
import { loading } from "./parts.js";
import { connectionBanner, poll } from "./poll.js";
import { session } from "./session.js";
import { shell } from "./shell.js";
import { namePage, signInPage } from "./sign_in.js";

let current = new AbortController();

/** Ends all that the screen before had going. */
function nextScreen() {
  current.abort();
  closeDialogs();
  current = new AbortController();
  return current.signal;
}

function endSession(why = "") {
  nextScreen();
  session.end();
  signInPage(why, start);
}

function signOut() {
  session.endEverywhere();
  endSession();
}

/** `outlast serve` prints a link that holds the token. It must not stay in the address bar. */
function takeTokenFromLink() {
  const given = /^#token=(.+)$/.exec(location.hash)?.[1];
  if (!given) return false;
  history.replaceState(null, "", location.pathname + location.search);
  const token = new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token").replace(/[^!-~]/g, "");
  if (token !== session.token) session.begin(token, "", false);
  return true;
}

function start() {
  if (!session.token) return endSession();
  const signal = nextScreen();
  fill(document.body, connectionBanner, loading());
  const enter = async () => {
    const me = await get("me");
    if (signal.aborted) return;
    session.describe(me);
    const screen = nextScreen();
    if (session.name || session.readOnly) shell(screen, signOut);
    else namePage(start, signOut);
  };
  poll(enter, { everyMs: 2000, signal, onError: (error) => error && endSession(error.message) });
}

addEventListener("signed-out", () => endSession("That token is not accepted. Sign in again."));
for (const type of ["storage", "pageshow"]) addEventListener(type, () => session.hasEndedElsewhere && endSession());
addEventListener("hashchange", () => takeTokenFromLink() && start());
if (session.hasEndedElsewhere) session.end();
takeTokenFromLink();
start();
