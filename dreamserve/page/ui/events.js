// What went wrong, newest first. An event leads to its step while that is kept.

import { $, html, redraw, setText } from "/ui/dom.js";
import { count, facts, moment } from "/ui/format.js";
import { goTo } from "/ui/selection.js";
import { recorded } from "/ui/setup.js";

/** The gravest first. */
export const EVENT_KINDS = {
  refused: ["Refused", "bad"],
  failed: ["Failed", "bad"],
  lost: ["History lost", "bad"],
  takeover: ["Takeover", "warn"],
  key: ["Wrong key", "warn"],
  denied: ["Not admitted", "warn"],
  late: ["Late", "warn"],
};

const NEVER_RECORDED = ["takeover", "key", "denied"];

const kinds = $("#event-kind");

let rows = [];

for (const [value, [name]] of Object.entries(EVENT_KINDS)) {
  if (!(recorded && NEVER_RECORDED.includes(value))) kinds.append(html("option", { value }, name));
}
kinds.addEventListener("change", showRows);
$("#events").addEventListener("click", ({ target }) => {
  const { key, step } = target.closest("button")?.dataset ?? {};
  if (key) goTo(key, step ? Number(step) : null);
});

export function showEvents(events, sessions) {
  const notBegun = new Set(sessions.filter(({ step }) => step === 0).map(({ key }) => key));
  rows = events.map((event) => ({ ...event, leads: event.step !== null || notBegun.has(event.key) }));
  showRows();
}

function showRows() {
  const chosen = rows.filter(({ kind }) => !kinds.value || kind === kinds.value);
  setText($("#event-count"), chosen.length ? count(chosen.length) : "none");
  redraw($("#events"), chosen, (events) => events.map(drawRow));
}

function drawRow({ kind, at, session_id, address, message, count: repeats, key, step, leads }) {
  const [name, tone] = EVENT_KINDS[kind];
  const link = { class: "link", type: "button", "data-key": key, "data-step": step ?? "" };
  const robot = session_id === null ? "" : html(leads ? "button" : "b", leads ? link : {}, session_id);
  return html(
    "li",
    {},
    html("time", { class: "quiet" }, moment(at)),
    html("span", { class: "tag", "data-tone": tone }, repeats > 1 ? `${name} × ${count(repeats)}` : name),
    html("span", { class: "who" }, robot, " ", html("span", { class: "quiet" }, address ?? "")),
    html("p", {}, message),
  );
}

export function drawEventAlert({ kind, at, message }) {
  const [name, tone] = EVENT_KINDS[kind];
  const title = kind === "refused" || kind === "failed" ? `Next request ${kind}` : name;
  return html("p", { class: "alert", "data-tone": tone }, html("b", {}, facts(title, moment(at))), " ", message);
}
