// Polls the server, keeps the selection, and hands each panel its part of the overview.

import { apiKey, fetchOverview, Unauthorized } from "/ui/api.js";
import { assignHues } from "/ui/colours.js";
import { showConnect } from "/ui/connect.js";
import { showDetail } from "/ui/detail.js";
import { $ } from "/ui/dom.js";
import { showLatency } from "/ui/latency.js";
import { locked } from "/ui/locked.js";
import { onBlockPicked, showPools } from "/ui/pool.js";
import { byId, onSessionPicked, showSessions } from "/ui/sessions.js";
import { showStatus, showUnreachable } from "/ui/status.js";
import { askForKey } from "/ui/unlock.js";

const POLL_MS = 500;

let overview;
let picked; // by the reader; remembered while a reset takes it off the list
let selected;
let wake = () => {};

function show() {
  const { status, pools, sessions, steps } = overview;
  sessions.sort(byId);
  const find = (key) => sessions.find((session) => session.key === key);
  const session = find(picked) ?? find(selected) ?? sessions[0];
  selected = session?.key;

  $("main").hidden = false;
  $("#watch").hidden = !session;
  assignHues(sessions);
  showPools(status, pools, sessions, selected);
  showLatency(steps, status.robot.actions.chunk_seconds);
  showConnect(status);
  showSessions(sessions, status.sessions.max, selected);
  showDetail(session, overview.selected?.key === selected ? overview.selected : null);
}

function pick(key) {
  picked = key;
  show();
  wake();
}

/** Until the next poll is due. A hidden tab has none due. */
function rest() {
  return new Promise((resolve) => {
    wake = () => document.hidden || resolve();
    setTimeout(wake, POLL_MS);
  });
}

async function poll() {
  const asked = selected;
  try {
    overview = await fetchOverview(asked);
  } catch (error) {
    if (error instanceof Unauthorized) return askForKey();
    showUnreachable(error);
    return rest();
  }
  showStatus(overview.status);
  show();
  if (selected === asked) await rest();
}

onSessionPicked(pick);
onBlockPicked(pick);
document.addEventListener("visibilitychange", () => wake());

if (locked && !apiKey.get()) await askForKey();
while (true) {
  try {
    await poll();
  } catch (error) {
    reportError(error); // one overview that cannot be drawn must not freeze the page
    await rest();
  }
}
