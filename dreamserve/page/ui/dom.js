// Strings reach the document only as text nodes and attribute values, so none is ever parsed as HTML.

export const $ = (selector) => document.querySelector(selector);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(element, { style = {}, ...attributes } = {}, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children);
  return element;
}

/** Leaves equal text alone, so that a reader's selection survives a refresh. */
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

const drawnFrom = new WeakMap();

/** Replaces the element's children with `draw(data)`, unless they were drawn from equal data. */
export function redraw(element, data, draw) {
  const signature = JSON.stringify(data);
  if (drawnFrom.get(element) === signature) return;
  drawnFrom.set(element, signature);
  element.replaceChildren(...draw(data));
}
