// How a question and an answer look. `actions` are the thread's: edit, retry and choose.

import { asMessageField, copyButton, count, element, explained, icon, iconButton } from "./dom.js";
import { Prose } from "./prose.js";

const PREVIEW_LENGTH = 160;
const SHORTEST_TIMED = 0.05; // seconds. Tokens that come in one burst show no speed
const ENDINGS = {
  stopped: "Stopped.",
  interrupted: "The page was closed before this answer ended.",
  length: "Cut short: the context, or the server's limit for an answer, is used up.",
};

const button = (label, className, onclick) =>
  element("button", { type: "button", className, onclick }, label);

/** The button waits while an answer is written. */
const held = (control, chat) => Object.assign(control, { disabled: Boolean(chat.running) });

function versions(message, chat, actions) {
  const all = chat.children(message.parent);
  const at = all.indexOf(message);
  const step = (name, label, other) => {
    const control = held(
      iconButton(name, label, () => actions.choose(other)),
      chat,
    );
    control.disabled ||= !other;
    return control;
  };
  const [previous, next] = [
    step("left", "Previous version", all[at - 1]),
    step("right", "Next version", all[at + 1]),
  ];
  return (
    all.length > 1 &&
    element("span", { className: "versions" }, previous, `${at + 1}/${all.length}`, next)
  );
}

function figuresOf({ tokens, firstTokens, first, last, cached, prompt }) {
  if (!tokens) return [];
  const speed = (tokens - firstTokens) / (last - first);
  return [
    last - first > SHORTEST_TIMED && `${speed < 10 ? speed.toFixed(1) : count(speed)} tokens/s`,
    `${count(tokens)} tokens`,
    `first token ${first.toFixed(2)} s`,
    cached !== undefined && `${count(cached)} of ${count(prompt)} cached`,
  ].filter(Boolean);
}

export class Question {
  constructor(message, chat, actions) {
    Object.assign(this, { message, chat, actions });
    const pictures = message.images.map((src) => element("img", { src, alt: "Attached image" }));
    this.bubble = element(
      "div",
      { className: "bubble", dir: "auto", hidden: !message.content },
      message.content,
    );
    this.bar = element("div", { className: "bar" });
    const images = element("div", { className: "images" }, ...pictures);
    this.element = element(
      "article",
      { className: "question", ariaLabel: "You" },
      images,
      this.bubble,
      this.bar,
    );
  }

  update() {
    const { message, chat, actions } = this;
    const edit = held(
      iconButton("edit", "Edit", () => this.edit()),
      chat,
    );
    const controls = [
      versions(message, chat, actions),
      copyButton("Copy", () => message.content),
      edit,
    ];
    this.bar.replaceChildren(...controls.filter(Boolean));
  }

  edit() {
    const field = element("textarea", {
      value: this.message.content,
      rows: 1,
      dir: "auto",
      ariaLabel: "Edited message",
    });
    const close = () => {
      form.replaceWith(this.bubble);
      this.bar.hidden = false;
      this.bar.lastChild.focus();
    };
    const send = element("button", { className: "primary" }, "Send");
    const buttons = element(
      "div",
      { className: "buttons" },
      button("Cancel", "outlined", close),
      send,
    );
    const form = element("form", { className: "editor" }, field, buttons);
    form.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.chat.running || !(field.value.trim() || this.message.images.length)) return;
      close();
      this.actions.edit(this.message, field.value.trim());
    };
    this.bubble.replaceWith(form);
    this.bar.hidden = true;
    asMessageField(field)();
    field.focus();
  }
}

export class Answer {
  constructor(message, chat, actions) {
    Object.assign(this, { message, chat, actions, thought: new Prose(), prose: new Prose() });
    this.label = element("span");
    this.preview = element("span", { className: "preview", ariaHidden: "true" });
    const summary = element("summary", {}, icon("right"), this.label, this.preview);
    this.fold = element("details", { ontoggle: () => this.grow() }, summary, this.thought.element);
    this.ending = element("div");
    this.controls = element("span", { className: "controls" });
    this.figures = element("span", { className: "figures" });
    const bar = element("div", { className: "bar" }, this.controls, this.figures);
    const parts = [this.fold, this.prose.element, this.ending, bar];
    this.element = element("article", { className: "answer", ariaLabel: "The model" }, ...parts);
  }

  /** What changes with each token. */
  grow() {
    const { content, reasoning, figures } = this.message;
    const isRunning = this.chat.running === this.message;
    const isThinking = isRunning && !content;
    const seconds = `${count(Math.max(1, figures.thought ?? 0))} s`;
    this.element.classList.toggle("waiting", isThinking && !reasoning.trim());
    this.element.ariaBusy = isRunning;
    this.fold.hidden = !reasoning.trim();
    this.label.textContent = isThinking ? `Thinking, ${seconds}` : `Thought for ${seconds}`;
    this.preview.replaceChildren(
      isThinking ? element("span", {}, reasoning.slice(-PREVIEW_LENGTH)) : "",
    );
    if (this.fold.open) this.thought.update(reasoning, !isRunning);
    this.prose.update(content, !isRunning);
    this.figures.replaceChildren(...figuresOf(figures).map((text) => element("span", {}, text)));
  }

  update() {
    const { message, chat, actions } = this;
    const isRunning = chat.running === message;
    const retry = () => actions.retry(message);
    const copy = message.content && copyButton("Copy", () => message.content);
    const again = !message.error && held(iconButton("retry", "Retry", retry), chat);
    const controls = isRunning ? [] : [versions(message, chat, actions), copy, again];
    this.controls.replaceChildren(...controls.filter(Boolean));
    if (message.error) {
      const text = element("span", {}, ...explained(message.error));
      this.ending.replaceChildren(text, held(button("Retry", "outlined", retry), chat));
    } else {
      const silent = message.content ? "" : "The model ended without an answer.";
      this.ending.textContent = isRunning ? "" : (ENDINGS[message.finish] ?? silent);
    }
    this.ending.className = message.error ? "error" : "ending";
    this.grow();
  }
}
