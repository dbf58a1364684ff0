// The list of conversations. On a narrow screen it is a drawer.

import { $, element, iconButton } from "./dom.js";

function setOpen(isOpen) {
  document.body.classList.toggle("drawer", isOpen);
  $("menu").ariaExpanded = document.querySelector("main").inert = isOpen;
  if (isOpen) $("new").focus();
}

export const close = () => setOpen(false);

$("menu").onclick = () => setOpen(true);
$("shade").onclick = close;
matchMedia("(max-width: 800px)").onchange = close;
$("sidebar").onkeydown = ({ key }) => {
  if (key !== "Escape") return;
  close();
  $("menu").focus();
};

export function show(records, current, onDelete) {
  const item = (record) => {
    const { id, title } = record;
    const link = element("a", { href: `#${id}`, dir: "auto", title, onclick: close }, title);
    if (id === current) link.ariaCurrent = "page";
    return element(
      "li",
      {},
      link,
      iconButton("delete", `Delete "${title}"`, () => onDelete(record)),
    );
  };
  $("conversations").replaceChildren(
    ...[...records].sort((a, b) => b.updated - a.updated).map(item),
  );
}
