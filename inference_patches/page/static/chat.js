// A conversation. Its messages form a tree, so that an edit or a retry loses nothing.

import * as server from "./server.js";
import * as store from "./store.js";

const SAVE_MS = 1000;
const TITLE_LENGTH = 80;

// crypto.randomUUID does not exist over plain HTTP on a LAN.
const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(3))].map((n) => n.toString(36)).join("");

function asSent({ role, content, reasoning, images }) {
  if (role === "assistant") return { role, content, reasoning };
  if (!images.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

/** Counts a chunk into an answer's figures. Times are the browser's, in seconds since the request. */
function measure(figures, usage, seconds) {
  figures.prompt = usage.prompt_tokens;
  figures.cached = usage.prompt_tokens_details?.cached_tokens ?? figures.cached;
  if (usage.completion_tokens > (figures.tokens ?? 0)) {
    Object.assign(figures, { tokens: usage.completion_tokens, last: seconds });
    figures.first ??= seconds;
    figures.firstTokens ??= figures.tokens;
  }
}

export class Chat {
  #controller = null;
  #isRemoved = false;
  messages = [];
  running = null; // the answer that is being written

  constructor(record) {
    const [system, effort] = ["system", "effort"].map(store.preferences.get);
    this.record = record ?? { id: newId(), title: "", updated: 0, leaf: null, system, effort };
  }

  static async load(record) {
    const chat = new Chat(record);
    chat.messages = (await store.messagesOf(record.id)).sort((a, b) => a.created - b.created);
    return chat;
  }

  /** The messages from the first to `id`. */
  path(id = this.record.leaf) {
    const byId = new Map(this.messages.map((message) => [message.id, message]));
    const path = [];
    for (let at = byId.get(id); at; at = byId.get(at.parent)) path.unshift(at);
    return path;
  }

  children(id) {
    return this.messages.filter((message) => message.parent === id);
  }

  /** Goes to the latest branch that starts at `message`. */
  choose(message) {
    for (let at = message; at; at = this.children(at.id).at(-1)) this.record.leaf = at.id;
    this.save();
  }

  async save(...changed) {
    if (this.messages.length && !this.#isRemoved) await store.save(this.record, ...changed);
  }

  remove() {
    this.#isRemoved = true;
    this.stop();
    return store.remove(this.record.id);
  }

  #add(parent, fields) {
    const message = {
      id: newId(),
      conversation: this.record.id,
      parent,
      created: Date.now(),
      ...fields,
    };
    this.messages.push(message);
    Object.assign(this.record, { leaf: message.id, updated: message.created });
    this.save(message);
    return message;
  }

  question(parent, content, images) {
    this.record.title ||=
      [...content.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "Image";
    return this.#add(parent, { role: "user", content, images });
  }

  /** Answers the message `parent`, and calls `onChange` as the answer grows. Returns any failure. */
  async answer(parent, onChange) {
    const history = this.path(parent).filter((m) => m.role === "user" || m.content || m.reasoning);
    const { system, effort } = this.record;
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...history.map(asSent),
    ];
    // Should the page close now, what has been saved says so.
    const fields = {
      role: "assistant",
      content: "",
      reasoning: "",
      finish: "interrupted",
      figures: {},
    };
    const answer = (this.running = this.#add(parent, fields));
    const controller = (this.#controller = new AbortController());
    const saving = setInterval(() => this.save(answer), SAVE_MS);
    const started = performance.now();
    try {
      onChange(answer);
      for await (const chunk of server.chat(
        { messages, reasoning_effort: effort || undefined },
        controller,
      )) {
        const seconds = (performance.now() - started) / 1000;
        const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
        if (chunk.usage) measure(answer.figures, chunk.usage, seconds);
        if (delta.reasoning) answer.figures.thought = seconds - (answer.figures.first ?? 0);
        answer.reasoning += delta.reasoning ?? "";
        answer.content += delta.content ?? "";
        answer.finish = finish_reason ?? answer.finish;
        onChange(answer);
      }
    } catch (error) {
      answer.finish = controller.signal.reason === "stopped" ? "stopped" : "error";
      if (answer.finish === "stopped") return null;
      answer.error = { cause: error.message, cure: error.cure ?? "Retry, or reload the page." };
      return error;
    } finally {
      clearInterval(saving);
      controller.abort();
      this.running = null;
      this.save(answer);
    }
    return null;
  }

  stop() {
    this.#controller?.abort("stopped");
  }
}
