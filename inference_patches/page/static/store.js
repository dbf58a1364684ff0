// What the browser keeps. docs/chat.md has the format. Every later release must open it: a change
// raises VERSION, and adds a step to UPGRADES.

const NAME = "inference-patches";
const UPGRADES = [
  (database) => {
    database.createObjectStore("conversations", { keyPath: "id" });
    const messages = database.createObjectStore("messages", { keyPath: "id" });
    messages.createIndex("conversation", "conversation");
  },
];
const VERSION = UPGRADES.length;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let opened;

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = ({ oldVersion }) =>
    UPGRADES.slice(oldVersion).forEach((step) => step(request.result, request.transaction));
  const database = await result(request);
  database.onversionchange = () => database.close(); // for a later release, in another tab
  return database;
}

/** A failure costs no answer: it is reported as an event, and the page goes on without a store. */
async function transact(mode, act) {
  try {
    const names = ["conversations", "messages"];
    const transaction = (await (opened ??= open())).transaction(names, mode);
    const done = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = names.map((name) => transaction.objectStore(name));
    return (await Promise.all([act(...stores), done]))[0];
  } catch (error) {
    dispatchEvent(new CustomEvent("storefailure", { detail: error }));
    return [];
  }
}

export const conversations = () => transact("readonly", (all) => result(all.getAll()));

export const messagesOf = (id) =>
  transact("readonly", (_, messages) => result(messages.index("conversation").getAll(id)));

/** Each message is a record of its own, so two tabs never write over each other's. */
export const save = (conversation, ...changed) =>
  transact("readwrite", (all, messages) => {
    all.put(conversation);
    changed.forEach((message) => messages.put(message));
  });

export const remove = (id) =>
  transact("readwrite", async (all, messages) => {
    all.delete(id);
    const keys = await result(messages.index("conversation").getAllKeys(id));
    keys.forEach((key) => messages.delete(key));
  });

const unsaved = new Map(); // where the browser lets a page keep nothing

export const preferences = {
  get(name) {
    try {
      return unsaved.get(name) ?? localStorage.getItem(`${NAME}.${name}`) ?? "";
    } catch {
      return "";
    }
  },
  set(name, value) {
    try {
      localStorage.setItem(`${NAME}.${name}`, value);
      unsaved.delete(name);
    } catch {
      unsaved.set(name, value);
    }
  },
};
