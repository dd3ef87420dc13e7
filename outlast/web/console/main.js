// Where the console starts: it signs the person in, then shows the page that the address names.

import { get } from "./api.js";
import { closeDialogs } from "./dialog.js";
import { fill } from "./dom.js";
import { loading } from "./parts.js";
import { connectionBanner, poll } from "./poll.js";
import { session } from "./session.js";
import { shell } from "./shell.js";
import { signInPage } from "./sign_in.js";

let current = new AbortController();

/** Ends all that the screen before had going. */
function nextScreen() {
  current.abort();
  closeDialogs();
  current = new AbortController();
  return current.signal;
}

function signOut(why = "") {
  nextScreen();
  session.keepToken("");
  signInPage(why, start);
}

/** `outlast serve` prints a link that holds the token. It must not stay in the address bar. */
function takeTokenFromLink() {
  const token = /^#token=(.+)$/.exec(location.hash)?.[1];
  if (!token) return false;
  history.replaceState(null, "", location.pathname + location.search);
  session.keepToken(new URLSearchParams(`token=${token.replaceAll("+", "%2B")}`).get("token").replace(/[^!-~]/g, ""));
  return true;
}

function start() {
  if (!session.token) return signOut();
  const signal = nextScreen();
  fill(document.body, connectionBanner, loading());
  const enter = async () => {
    const me = await get("me");
    if (signal.aborted) return;
    session.describe(me);
    shell(nextScreen(), () => signOut());
  };
  poll(enter, { everyMs: 2000, signal, onError: (error) => error && signOut(error.message) });
}

addEventListener("signed-out", () => signOut("That token is not accepted. Sign in again."));
addEventListener("hashchange", () => takeTokenFromLink() && start());
takeTokenFromLink();
start();
