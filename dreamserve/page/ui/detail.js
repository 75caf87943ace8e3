// The selected session: what has become of it, its timeline, and one of its steps.

import { hueOf } from "/ui/colours.js";
import { $, setText } from "/ui/dom.js";
import { moment } from "/ui/format.js";
import { select, selection, visit } from "/ui/selection.js";
import { recorded } from "/ui/setup.js";
import { showStep } from "/ui/step.js";
import { showTimeline } from "/ui/timeline.js";

let known; // the selected session's last row, which outlasts its place in the list

$("#successor").addEventListener("click", () => visit({ key: known.successor.key, step: null }));
$("#follow").addEventListener("change", ({ target }) => select({ follow: target.checked }));

/** `detail` is null from the choice of a session until the server has described it. */
export function showDetail(session, detail, events) {
  known = session ?? (known?.key === selection.key ? known : null);
  if (session) $("#detail").style.setProperty("--hue", hueOf(session.key));
  setText($("#detail-id"), known?.id ?? "Unknown session");
  setText($("#detail-address"), detail?.step?.address ?? known?.address ?? "");
  $("#follow").checked = selection.follow;

  const [tone, text] = notice(session, detail) ?? [];
  $("#notice").hidden = !text;
  $("#notice").dataset.tone = tone ?? "";
  setText($("#notice-text"), text ?? "");
  $("#successor").hidden = !session?.successor;

  showTimeline(detail, events);
  showStep(selection.key, detail?.step, events);
}

function notice(session, detail) {
  if (!session && recorded) return ["warn", "This episode is not among those that have been read."];
  if (!session && detail?.on_disk) return ["", "This session is on disk. It goes on at its robot's next step."];
  if (!session && !detail) return;
  if (!session) return ["warn", "The server no longer has this session."];
  const { state, ended, successor, step, last_at, damage } = session;
  const next = successor ? ` Its robot has gone on to ${successor.id}.` : "";
  if (state === "ended") return ["", `This session has ended: ${ended}.${next}`];
  if (state === "stored") return ["", `This session has left memory: ${ended}. It can go on from the state folder.`];
  if (state === "left") return ["", `This episode is over.${next}`];
  if (state === "disconnected") return ["warn", `Its robot has disconnected. The last step was at ${moment(last_at)}.`];
  if (damage) return ["warn", `Part of this episode is missing: ${damage}.`];
  if (state === "refused") return ["bad", "This episode's last request was refused."];
  if (state === "failed") return ["bad", "This episode's last request failed."];
  if (step === 0) return ["", "An episode has begun, and has taken no step."];
  if (detail && !detail.step) return ["", "None of its steps is kept. The next one will appear here."];
}
