// Elements and numbers. Text only ever enters the page as a text node or an attribute's value.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const byId = (id) => document.getElementById(id);
const quiet = (...text) => html("span", { class: "quiet" }, ...text);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const words = (identifier) => identifier.replaceAll("_", " ");

const NOTHING = "–";
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

function amount(value) {
  if (value == null) return NOTHING;
  return value >= 10 || Number.isInteger(value) ? WHOLE.format(value) : value.toFixed(1);
}

function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 0.9995e-3) return `${THREE_DIGITS.format(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${THREE_DIGITS.format(seconds * 1e3)} ms`;
  return `${THREE_DIGITS.format(seconds)} s`;
}

function age(seconds) {
  const units = [[86400, "days"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

function size(bytes) {
  const units = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]];
  const [each, unit] = units.find(([each]) => bytes >= each) ?? [1, "B"];
  return `${amount(bytes / each)} ${unit}`;
}

const percent = (share) => `${amount(Math.round(share * 1000) / 10)}%`;
const counted = (number, noun) => `${amount(number)} ${noun}${number === 1 ? "" : "s"}`;
