// Joins the parts: which chat is open, what the server says of itself, and the two dialogs.

import { Chat } from "./chat.js";
import * as composer from "./composer.js";
import { $, count, element, explained, iconButton } from "./dom.js";
import * as server from "./server.js";
import * as sidebar from "./sidebar.js";
import * as store from "./store.js";
import * as thread from "./thread.js";

const RECONNECT_MS = 3000;
const EFFORTS = { "": "default", none: "off", xhigh: "extra high" };

const answering = new Map(); // chats by id. One goes on while another is open
const { preferences } = store;
let chat = new Chat();
let reconnection = 0;
let storeCure = "";

function notify(failure) {
  const dismiss = iconButton("close", "Dismiss", () => ($("notice").hidden = true));
  $("notice").replaceChildren(element("span", {}, ...explained(failure)), dismiss);
  $("notice").hidden = false;
}

/** Resolves to whether it was saved. */
function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "save")));
}

async function askForKey() {
  if ($("key-dialog").open) return false;
  $("key-refused").hidden = !preferences.get("key");
  const isGiven = await ask($("key-dialog"));
  if (isGiven) preferences.set("key", $("key").value.trim());
  $("key").value = "";
  return isGiven;
}

function showEffort() {
  $("effort").value = chat.record.effort;
  if ($("effort").selectedIndex < 0) $("effort").value = "";
}

function showServer({ model, context, images, efforts }) {
  $("model").textContent = model;
  $("facts").textContent = `${count(context)} tokens of context${images ? ", with images" : ""}`;
  composer.allowImages(images);
  $("effort").replaceChildren(
    ...["", ...efforts].map((name) => new Option(EFFORTS[name] ?? name, name)),
  );
  $("thinking").hidden = !efforts.length;
  $("forget").hidden = !preferences.get("key");
  showEffort();
}

/** Resolves to whether the server answers. */
async function connect() {
  clearTimeout(reconnection);
  try {
    showServer(await server.status());
    if (document.body.dataset.server !== "up") thread.show(chat, actions); // to render what is plain
    document.body.dataset.server = "up";
    return true;
  } catch (failure) {
    document.body.dataset.server = "down";
    $("facts").textContent =
      failure.kind === "key" ? failure.cause : `${failure.message} Trying again.`;
    if (failure.kind === "key") return (await askForKey()) && connect();
    clearTimeout(reconnection);
    reconnection = setTimeout(connect, RECONNECT_MS);
    return false;
  }
}

async function showList() {
  sidebar.show(await store.conversations(), chat.record.id, remove);
}

function show() {
  thread.show(chat, actions);
  composer.setBusy(Boolean(chat.running));
  document.title = chat.record.title || "inference-patches";
  $("system").classList.toggle("set", Boolean(chat.record.system));
  showEffort();
}

async function answer(parent) {
  const asked = chat;
  const finished = asked.answer(parent, thread.grow);
  answering.set(asked.record.id, asked);
  history.replaceState(null, "", `#${asked.record.id}`);
  $("announcer").textContent = "";
  show();
  showList();
  thread.follow();
  composer.focus();
  const failure = await finished;
  answering.delete(asked.record.id);
  if (asked !== chat) return;
  show();
  $("announcer").textContent = failure
    ? `${failure.message} ${failure.cure}`
    : "The answer has ended.";
  if (failure?.kind !== "key")
    connect(); // it may have gone, or come back with another model
  else if ((await connect()) && asked === chat && !chat.running) answer(parent);
}

const actions = {
  edit: (message, text) => answer(chat.question(message.parent, text, message.images).id),
  retry: (message) => answer(message.parent),
  choose(message) {
    chat.choose(message);
    show();
    thread.viewOf(message).element.querySelector(".versions :enabled").focus();
  },
};

async function open() {
  const id = location.hash.slice(1);
  const record = (await store.conversations()).find((each) => each.id === id);
  const opened = answering.get(id) ?? (record ? await Chat.load(record) : new Chat());
  if (id !== location.hash.slice(1) || (chat.running && id === chat.record.id)) return;
  chat = opened;
  show();
  showList();
  thread.follow();
  composer.focus();
}

async function remove(record) {
  if (!confirm(`Delete "${record.title}"?`)) return;
  const isOpen = record.id === chat.record.id;
  await (isOpen ? chat : (answering.get(record.id) ?? new Chat(record))).remove();
  if (isOpen) location.hash = "";
  showList();
}

function setForNewChatsToo(name, value) {
  chat.record[name] = value;
  preferences.set(name, value);
  chat.save();
  show();
}

$("new").onclick = () => {
  sidebar.close();
  location.hash = "";
  composer.focus();
};
$("stop").onclick = () => chat.stop();
$("effort").onchange = () => setForNewChatsToo("effort", $("effort").value);
$("system").onclick = async () => {
  $("system-text").value = chat.record.system;
  if (await ask($("system-dialog"))) setForNewChatsToo("system", $("system-text").value.trim());
};
$("forget").onclick = () => {
  preferences.set("key", "");
  location.reload();
};
addEventListener("keydown", ({ key, target, isComposing }) => {
  if (key === "Escape" && !isComposing && !target.closest("dialog, aside, .editor")) chat.stop();
});
addEventListener("hashchange", open);
addEventListener("focus", showList); // another tab may have added to it
addEventListener("storefailure", ({ detail }) => {
  const cures = {
    VersionError: "A later release stored them. They are untouched, and that release opens them.",
    QuotaExceededError: "Its storage is full: delete some chats.",
  };
  const cure = cures[detail?.name] ?? "Let this site store data, and reload.";
  if (cure === storeCure) return; // every save would bring it back
  storeCure = cure;
  notify({ cause: "This browser is not keeping your chats.", cure });
});
composer.start({
  onSend: (text, images) => answer(chat.question(chat.record.leaf, text, images).id),
  onEditLast: () => thread.viewOf(chat.path().findLast(({ role }) => role === "user"))?.edit(),
  onFailure: notify,
});

const base = new URL(".", location).href.slice(0, -1);
const isDefault = /^http:\/\/(127\.0\.0\.1|localhost):8000$/.test(base);
$("address").textContent = `${base}/v1`;
$("launch").textContent = `inference-patches launch claude${isDefault ? "" : ` --url ${base}`}`;
$("welcome").hidden = Boolean(location.hash);
open();
// The server starts its renderer at the first text, which should not be the first answer.
if (await connect()) server.render("", true).catch(() => {});
