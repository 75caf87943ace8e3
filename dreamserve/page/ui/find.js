// The search of the list. Every word must be in a session's id, prompts, events, address, files or dates, or be a
// time when it ran.

import { EVENT_KINDS } from "/ui/events.js";
import { day } from "/ui/format.js";

const TIME = /^(\d?\d):(\d\d)(?::(\d\d))?$/;

export function matches(search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return (session) => {
    if (!words.length) return true;
    const { id, prompt, prompts = [], files = [], marks, state, adapter, address, first_at, last_at } = session;
    const events = marks.map((kind) => `${EVENT_KINDS[kind][0]} ${EVENT_KINDS[kind][2] ?? ""}`);
    const damage = state === "damaged" ? state : "";
    const parts = [id, prompt, prompts, files, events, damage, adapter, address, day(first_at), day(last_at)];
    const text = parts.flat().join("\n").toLowerCase();
    return words.every((word) => text.includes(word) || ranAt(word, session));
  };
}

/** Within that minute, or that second, of the day on which it began or ended. */
function ranAt(word, { first_at, last_at }) {
  const [, hours, minutes, seconds] = TIME.exec(word) ?? [];
  if (!hours) return false;
  return [first_at, last_at].some((at) => {
    const from = new Date(1000 * at).setHours(hours, minutes, seconds ?? 0, 0) / 1000;
    return from <= last_at && first_at < from + (seconds ? 1 : 60);
  });
}
