// Shows Markdown as it grows. The server renders and sanitises it, and only ever the blocks that
// can still change, so a long answer costs no more for each token than a short one.

import { copyButton, element } from "./dom.js";
import * as server from "./server.js";

const LEAST_PAUSE_MS = 50;
const PATIENCE_MS = 500; // after which a text shows plain until it is rendered
const LONG_BLOCK = 4000; // characters

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function nodesOf(html) {
  const { content } = element("template", { innerHTML: html });
  for (const block of content.querySelectorAll(".code")) {
    const code = block.querySelector("code");
    block.querySelector(".language").append(copyButton("Copy code", () => code.textContent));
  }
  return [...content.children];
}

function lengthOfLines(text, lines) {
  const ends = /\r\n?|\n/g;
  while (lines-- > 0) if (!ends.exec(text)) return text.length;
  return ends.lastIndex;
}

export class Prose {
  element = element("div", { className: "prose", dir: "auto" });
  #text = "";
  #isWhole = false;
  #settled = 0; // characters
  #shown = 0;
  #growing = []; // the nodes of the rest
  #isBusy = false;
  #isStale = false;

  /** `text` begins with the last call's. A text that could not be rendered is tried again. */
  update(text, isWhole) {
    if (this.#settled === text.length || (this.#shown === text.length && !isWhole)) return;
    [this.#text, this.#isWhole, this.#isStale] = [text, isWhole, true];
    this.#runAhead();
    if (!this.#isBusy) this.#catchUp();
  }

  /** One huge block is slow to render, so meanwhile its new text is added as it is. */
  #runAhead() {
    let last = this.#growing.at(-1);
    if (!last?.matches(".plain") && (!last || this.#shown - this.#settled < LONG_BLOCK)) return;
    while (last.lastElementChild?.matches("pre, code, li, p, ul, ol")) last = last.lastElementChild;
    last.append(this.#text.slice(this.#shown));
    this.#shown = this.#text.length;
  }

  #replaceGrowing(settled, growing, shown) {
    this.#growing.forEach((node) => node.remove());
    for (const node of [...settled, ...growing]) this.element.append(node);
    [this.#growing, this.#shown] = [growing, shown];
  }

  #showPlain() {
    const plain = element("p", { className: "plain" }, this.#text.slice(this.#settled));
    this.#replaceGrowing([], [plain], this.#text.length);
  }

  async #catchUp() {
    this.#isBusy = true;
    while (this.#isStale && this.#settled < this.#text.length) {
      this.#isStale = false;
      const [end, started] = [this.#text.length, performance.now()];
      const rest = this.#text.slice(this.#settled);
      const impatience = setTimeout(() => this.#shown || this.#showPlain(), PATIENCE_MS);
      try {
        const { settled, lines, growing } = await server.render(rest, this.#isWhole);
        this.#replaceGrowing(nodesOf(settled), nodesOf(growing), end);
        this.#settled += lengthOfLines(rest, lines);
        this.#runAhead();
      } catch {
        this.#showPlain();
      }
      clearTimeout(impatience);
      if (!this.#isWhole) await sleep(Math.max(LEAST_PAUSE_MS, performance.now() - started));
    }
    this.#isBusy = false;
  }
}
