// The predicted video, which is decoded only for a step that someone asks about.

import { askForVideo, cancelVideo, fetchMedia } from "/ui/api.js";
import { $, setText } from "/ui/dom.js";
import { age, count, facts, moment } from "/ui/format.js";
import { select, selection } from "/ui/selection.js";

const STOPPED_SECONDS = 5;

let seen = {}; // the last `session`, `prediction` and `link` that the server's overview gave
let command; // the reader's last, which overrules the overview until one is asked for after its answer
let failure; // of the last request for this session
let video = {}; // the `key` and `id` of the one on show
let loading = false;
let waiting = false;

$("#predict").addEventListener("click", () => {
  if (waiting || !seen.prediction.possible) return;
  send({ key: selection.key, state: "wanted" });
  select({ step: null });
});
$("#cancel").addEventListener("click", () => {
  send({ key: selection.key, state: null });
  $("#predict").focus();
});

async function send({ key, state }) {
  const own = (command = { key, state, answeredAt: Infinity });
  [failure, waiting] = [null, false];
  showRequest();
  try {
    await (state ? askForVideo : cancelVideo)(key);
    own.answeredAt = performance.now();
  } catch (error) {
    if (command !== own) return;
    if (!state) return (own.unsent = true);
    command = { key, state: null, answeredAt: performance.now() };
    [failure, waiting] = [`The request failed (${error.message}). Try again.`, false];
    showRequest();
  }
}

export function showPrediction(session, detail, link) {
  if (command?.unsent && link.up) send(command);
  if (link.askedAt > command?.answeredAt) command = null;
  if (video.key !== selection.key) {
    [failure, waiting] = [null, false];
    display({ key: selection.key });
  }
  seen = { session, prediction: detail?.prediction, filmed: detail?.step?.video, link };
  if (detail) load(detail.key, seen.filmed);
  showRequest();
}

function showRequest() {
  const { session, prediction, filmed } = seen;
  $("#prediction").hidden = !prediction || !session;
  if (!prediction || !session) return;
  let state = command?.key === session.key ? command.state : prediction.state;
  if (waiting && !state && filmed && filmed.id !== video.id) state = "running"; // until the video is here
  waiting = Boolean(state);
  $("#predict").setAttribute("aria-disabled", waiting || !prediction.possible); // `disabled` would drop the focus
  $("#cancel").hidden = state !== "wanted";
  setText($("#predict-note"), note(state, seen));
}

function note(state, { session, prediction, link }) {
  if (state && !link.up) return "The server cannot be reached, so no video can come.";
  if (state === "running") return "Predicting the video.";
  if (state === "wanted") {
    const stopped = !session.busy && session.idle_seconds >= STOPPED_SECONDS;
    if (stopped) return `The robot has taken no step for ${age(session.idle_seconds)}. The video needs its next one.`;
    return "Waiting for the robot's next step, which will be slower.";
  }
  if (failure) return failure;
  if (prediction.error) return `No video came: ${prediction.error}`;
  if (!prediction.possible) return "Its robot has gone or its episode is over, so there is no step to predict from.";
  return "Decodes what the model expects at the robot's next step, and makes that one step slower.";
}

/** `filmed` is the newest step with a video, up to the chosen one. A fetch that fails is made up by the next. */
async function load(key, filmed) {
  if (!filmed && video.id !== undefined) display({ key });
  if (!filmed || filmed.id === video.id || loading) return;
  loading = true;
  const url = await fetchMedia(key, filmed.id, "video");
  loading = false;
  if (url && key === video.key) display({ key, ...filmed }, url);
  else URL.revokeObjectURL(url);
  showRequest();
}

function display(step, url) {
  const element = $("#video");
  URL.revokeObjectURL(element.src);
  if (url) element.src = url;
  else element.removeAttribute("src");
  element.load(); // without it, a video plays on after its source is gone
  $("#predicted").hidden = !url;
  setText($("#video-step"), url ? facts(`at step ${count(step.step)}`, moment(step.at)) : "");
  video = step;
}
