// Where a message is written, with its images.

import { $, asMessageField, element, iconButton, isTouch } from "./dom.js";
import { dataUrlOf } from "./images.js";
import { Failure } from "./server.js";

const input = $("input");
const resize = asMessageField(input);
let images = [];
let mostImages = 0;
let isBusy = false;
let reading = Promise.resolve();

function showImages() {
  const thumbnail = (src, at) => {
    const remove = iconButton("close", "Remove the image", () => {
      images.splice(at, 1);
      showImages();
      focus();
    });
    return element("span", {}, element("img", { src, alt: "Attached image" }), remove);
  };
  $("attachments").replaceChildren(...images.map(thumbnail));
}

async function attach(file) {
  if (!mostImages) {
    const cure = "`inference-patches doctor MODEL` says why, and how to turn them on.";
    throw new Failure("This server takes no images.", cure);
  }
  if (images.length >= mostImages) {
    throw new Failure(`This server takes at most ${mostImages} images.`, "Remove one first.");
  }
  images.push(await dataUrlOf(file));
  showImages();
}

/** Not on a phone, whose keyboard would cover the answer. */
export const focus = () => isTouch || input.focus();

export function allowImages(most) {
  mostImages = most;
  $("attach").hidden = !most;
}

export function setBusy(isAnswering) {
  if (document.activeElement === $(isAnswering ? "send" : "stop")) focus();
  isBusy = $("send").hidden = isAnswering;
  $("stop").hidden = !isAnswering;
}

export function start({ onSend, onEditLast, onFailure }) {
  const take = (files, event) => {
    if (!files.length) return;
    event.preventDefault();
    for (const file of files) reading = reading.then(() => attach(file)).catch(onFailure);
  };
  $("attach").onclick = () => $("files").click();
  $("files").onchange = (event) => {
    take([...event.target.files], event);
    event.target.value = "";
  };
  // A spreadsheet puts a picture of its cells beside their text.
  input.onpaste = (event) => {
    if (!event.clipboardData.getData("text/plain")) take(event.clipboardData.files, event);
  };
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => take(event.dataTransfer.files, event);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || input.value || isBusy) return;
    event.preventDefault();
    onEditLast();
  });
  $("composer").onsubmit = async (event) => {
    event.preventDefault();
    await reading;
    const [text, attached] = [input.value.trim(), images];
    if (isBusy || !(text || attached.length)) return;
    [input.value, images] = ["", []];
    resize();
    showImages();
    onSend(text, attached);
  };
}
