// The messages on show. It follows a growing answer, unless the reader has scrolled up.

import { $ } from "./dom.js";
import { Answer, Question } from "./messages.js";

const NEAR_THE_END = 24; // pixels

const [scroller, thread] = [$("scroller"), $("thread")];
let views = new Map(); // by message
let isFollowing = true;
let lastTop = 0;
let frame = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function keepUp() {
  if (isFollowing && views.size)
    lastTop = scroller.scrollTop = scroller.scrollHeight - scroller.clientHeight;
  $("latest").hidden = isFollowing || distanceToEnd() < NEAR_THE_END;
}

export function follow() {
  isFollowing = true;
  keepUp();
}

scroller.addEventListener("scroll", () => {
  if (distanceToEnd() < NEAR_THE_END) isFollowing = true;
  else if (scroller.scrollTop < lastTop - 1) isFollowing = false;
  lastTop = scroller.scrollTop;
  $("latest").hidden = isFollowing;
});
// Unfolding a finished thought must not scroll its beginning away.
thread.addEventListener("click", ({ target }) => {
  if (target.closest("[aria-busy=false] summary")) isFollowing = false;
});
const sizes = new ResizeObserver(keepUp);
[thread, scroller].forEach((box) => sizes.observe(box));
$("latest").onclick = follow;

export const viewOf = (message) => views.get(message);

export function show(chat, actions) {
  const viewFor = (m) =>
    views.get(m) ?? new (m.role === "user" ? Question : Answer)(m, chat, actions);
  const shown = new Map(chat.path().map((message) => [message, viewFor(message)]));
  // What stays is a common beginning. Left in place, it keeps its focus and its selection.
  views.forEach((view, message) => shown.has(message) || view.element.remove());
  shown.forEach((view, message) => views.has(message) || thread.append(view.element));
  views = shown;
  views.forEach((view) => view.update());
  $("welcome").hidden = views.size > 0;
}

/** At most once a frame, however fast the tokens come. */
export function grow(message) {
  if (!views.has(message)) return;
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => views.get(message)?.grow());
}
