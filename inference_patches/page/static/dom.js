// Small helpers. Text only ever enters the page as text nodes, but for prose.js.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, onclick };
  const button = element("button", properties, icon(name));
  button.setAttribute("aria-label", label);
  return button;
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, () => {
    // navigator.clipboard does not exist over plain HTTP on a LAN.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    const field = element("textarea", { className: "unseen", value: " ", readOnly: true });
    field.addEventListener("copy", fill);
    button.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

export const isTouch = matchMedia("(pointer: coarse)").matches;

/** Makes a text area grow with its text, and submit its form at Enter. Returns what resizes it. */
export function asMessageField(field) {
  const resize = () => {
    field.style.height = "auto";
    field.style.height = `${field.scrollHeight}px`;
  };
  field.addEventListener("input", resize);
  field.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari tells only by the code
    if (event.key === "Enter" && !event.shiftKey && !isComposing && !isTouch) {
      event.preventDefault();
      field.form.requestSubmit();
    }
  });
  return resize;
}

export const explained = ({ cause, cure }) => [element("strong", {}, cause), ` ${cure}`];

export const count = (number) => Math.round(number).toLocaleString("en");
