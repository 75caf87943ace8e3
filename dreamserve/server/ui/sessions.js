// The list of sessions. Focus stays on the list itself, so no refresh can take it away.

import { hueOf } from "/ui/colours.js";
import { $, html, setText } from "/ui/dom.js";
import { age, count, facts } from "/ui/format.js";

const HISTORY_TONES = { kept: "good", rebuilt: "warn", lost: "bad" };
const IDLE_SECONDS = 5;

const list = $("#sessions");
const rows = new Map();
const collator = new Intl.Collator("en", { numeric: true });

export const byId = (a, b) => collator.compare(a.id, b.id) || (a.key < b.key ? -1 : 1);

export function onSessionPicked(pick) {
  list.addEventListener("click", ({ target }) => {
    const row = target.closest("li");
    if (row) pick(row.dataset.key);
  });
  list.addEventListener("keydown", (event) => {
    const current = list.querySelector("[aria-selected=true]");
    const row = {
      ArrowUp: current.previousElementSibling ?? current,
      ArrowDown: current.nextElementSibling ?? current,
      Home: list.firstElementChild,
      End: list.lastElementChild,
    }[event.key];
    if (!row) return;
    event.preventDefault();
    pick(row.dataset.key);
    row.scrollIntoView({ block: "nearest" });
  });
}

export function showSessions(sessions, max, selected) {
  setText($("#session-count"), `${count(sessions.length)} of at most ${count(max)}`);
  const keys = new Set(sessions.map((session) => session.key));
  for (const [key, row] of rows) {
    if (keys.has(key)) continue;
    row.remove();
    rows.delete(key);
  }
  sessions.forEach((session, index) => {
    if (!rows.has(session.key)) {
      rows.set(session.key, list.insertBefore(drawRow(session), list.children[index] ?? null));
    }
    update(rows.get(session.key), session, session.key === selected);
  });
  list.setAttribute("aria-activedescendant", rows.get(selected)?.id ?? "");
}

function drawRow({ key, id }) {
  return html(
    "li",
    { id: `session-${key}`, role: "option", "data-key": key, style: { "--hue": hueOf(key) } },
    html("b", { class: "id swatched", title: id }, id),
    html("span", { class: "tag" }),
    html("span", { class: "prompt" }),
    html("span", { class: "progress quiet" }),
  );
}

function update(row, session, isSelected) {
  const [, history, prompt, progress] = row.children;
  row.setAttribute("aria-selected", isSelected);
  row.classList.toggle("away", !session.connected);
  setText(history, session.history);
  history.dataset.tone = HISTORY_TONES[session.history] ?? "";
  setText(prompt, session.prompt);
  setText(progress, facts(`step ${count(session.step)}`, session.adapter, activity(session)));
}

function activity({ connected, busy, idle_seconds }) {
  if (!connected) return "disconnected";
  if (busy) return "stepping";
  return idle_seconds >= IDLE_SECONDS && `idle for ${age(idle_seconds)}`;
}
