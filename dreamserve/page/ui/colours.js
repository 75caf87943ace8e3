// A session keeps one hue for as long as it lasts. The theme supplies the lightness.

const FIRST_HUE = 268;
const GOLDEN_ANGLE = 137.5; // each new hue falls in one of the widest gaps

const slots = new Map();

export function assignHues(sessions) {
  const keys = new Set(sessions.map((session) => session.key));
  for (const key of slots.keys()) if (!keys.has(key)) slots.delete(key);

  const taken = new Set(slots.values());
  let slot = 0;
  for (const key of keys) {
    if (slots.has(key)) continue;
    while (taken.has(slot)) slot++;
    slots.set(key, slot++);
  }
}

export const hueOf = (key) => (FIRST_HUE + GOLDEN_ANGLE * slots.get(key)) % 360;
