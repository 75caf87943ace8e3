// What the reader has chosen. It lives in the address, so it survives a reload and can be sent to someone.

const PAUSE_MS = 300;

const listeners = [];

let pending;

/** `step` is a step's id, or null for the newest. `follow` goes on to a robot's next episode. */
export const selection = read();

function read() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [key, step] = [parameters.get("session") ?? "", parameters.get("step") ?? ""];
  return {
    key: /^[0-9a-f]{64}$/.test(key) ? key : null,
    step: /^\d{1,16}$/.test(step) ? Number(step) : null,
    find: parameters.get("find") ?? "",
    follow: parameters.has("follow"),
  };
}

export const onSelection = (listener) => listeners.push(listener);

/** While a reader drags or types, the address waits for a pause: browsers limit how often it may change. */
export function select(changes, ongoing = false) {
  Object.assign(selection, changes);
  for (const listener of listeners) listener();
  clearTimeout(pending);
  if (ongoing) pending = setTimeout(remember, PAUSE_MS);
  else remember();
}

function remember() {
  const { key, step, find, follow } = selection;
  const chosen = Object.entries({ session: key, step, find: find || null, follow: follow ? "on" : null });
  history.replaceState(null, "", `#${new URLSearchParams(chosen.filter(([, value]) => value !== null))}`);
}

/** The reader's own move, which Back undoes. */
export function visit(changes) {
  if (changes.key !== selection.key) {
    remember();
    history.pushState(null, "", location.href);
  }
  select(changes);
}

/** The choice of another session ends the following, which would lead straight away from a finished one. */
export const choose = (key, step = null) => visit({ key, step, follow: selection.follow && key === selection.key });

/** From another panel, which may be a screen away. */
export function goTo(key, step = null) {
  choose(key, step);
  document.querySelector("#detail").scrollIntoView({ block: "nearest" });
}

let linked = Boolean(selection.key);

/** Whether the reader has come by a link since this was last asked. */
export function cameByLink() {
  const came = linked;
  linked = false;
  return came;
}

addEventListener("hashchange", () => {
  linked = true;
  select(read());
});
