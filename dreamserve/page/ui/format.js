export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (fraction) => `${100 * fraction}%`;

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** Joins the parts that are present. */
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

/** To two places, and never "-0.00". */
export const decimal = (number) => number.toFixed(2).replace(/^-(0\.00)$/, "$1");

const padded = (...parts) => parts.map((part) => String(part).padStart(2, "0"));

export function clock(epochSeconds) {
  const time = new Date(1000 * epochSeconds);
  return padded(time.getHours(), time.getMinutes(), time.getSeconds()).join(":");
}

export function day(epochSeconds) {
  const time = new Date(1000 * epochSeconds);
  return padded(time.getFullYear(), time.getMonth() + 1, time.getDate()).join("-");
}

/** In the reader's time zone, with the date unless it is today's. */
export const moment = (at) => (day(at) === day(Date.now() / 1000) ? clock(at) : `${day(at)} ${clock(at)}`);

export function duration(ms) {
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  return `${Number((ms / 1000).toPrecision(3))} s`;
}

export function age(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(number, 1)) / 3));
  return `${Number((number / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
