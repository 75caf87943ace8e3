// The selected session: its prompt, and the canvas that the model got.

import { showActions } from "/ui/actions.js";
import { hueOf } from "/ui/colours.js";
import { $, html, redraw, setText } from "/ui/dom.js";
import { count, duration, facts, percent, plural } from "/ui/format.js";
import { Media } from "/ui/media.js";
import { showPrediction } from "/ui/prediction.js";

const canvas = new Media($("#canvas"), "canvas");

/** `detail` is null from the choice of a session until the server has described it. */
export function showDetail(session, detail) {
  canvas.show(session?.key, detail?.picture && detail.version);
  showPrediction(session, detail);
  $("#detail").setAttribute("aria-busy", !detail);
  if (session) showHeading(session);
  if (!detail) return;
  showViews(detail.picture);
  showActions(detail);
}

function showHeading({ key, id, prompt, step, history, context_frames, infer_ms, adapter }) {
  $("#detail").style.setProperty("--hue", hueOf(key));
  setText($("#detail-id"), id);
  setText($("#detail-prompt"), prompt);
  setText(
    $("#detail-facts"),
    facts(
      adapter && `adapter ${adapter}`,
      `step ${count(step)}`,
      `history ${history}`,
      plural(context_frames, "context frame"),
      `model ${duration(infer_ms)}`,
    ),
  );
}

function showViews(picture) {
  $("#seen").hidden = !picture;
  if (!picture) return;
  setText($("#canvas-size"), `${picture.width} × ${picture.height} px`);
  $("#frame").style.aspectRatio = `${picture.width} / ${picture.height}`;
  redraw($("#views"), picture, ({ views }) => views.map((view) => drawView(view, picture)));
}

function drawView(view, { width, height }) {
  const style = {
    left: percent(view.left / width),
    top: percent(view.top / height),
    width: percent(view.width / width),
    height: percent(view.height / height),
  };
  return html("div", { style }, html("span", {}, view.camera));
}
