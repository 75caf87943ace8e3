// The predicted video, which is decoded only for a step that someone asks about.

import { askForVideo } from "/ui/api.js";
import { $, setText } from "/ui/dom.js";
import { count } from "/ui/format.js";
import { Media } from "/ui/media.js";

const button = $("#predict");
const video = new Media($("#video"), "video");

let shown; // the session's key
let failure; // of the last request for that session

button.addEventListener("click", async () => {
  failure = null;
  showRequest(true);
  await askForVideo(shown).catch((error) => (failure = `The request failed (${error.message}). Try again.`));
});

export function showPrediction(session, detail) {
  if (session?.key !== shown) failure = null;
  shown = session?.key;
  video.show(shown, detail?.video_step);
  if (!detail) return;
  $("#prediction").hidden = !detail.predicts_video;
  $("#predicted").hidden = !detail.video_step;
  setText($("#video-step"), detail.video_step ? `at step ${count(detail.video_step)}` : "");
  showRequest(detail.video_wanted);
}

function showRequest(waiting) {
  button.setAttribute("aria-disabled", waiting); // `disabled` would drop the focus
  const note = waiting
    ? "Waiting for the robot's next step, which will be slower."
    : (failure ?? "Decodes what the model expects at the robot's next step, and makes that one step slower.");
  setText($("#predict-note"), note);
}
