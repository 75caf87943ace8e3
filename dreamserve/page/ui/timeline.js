// The way back through a session: a bar for each step near the chosen one, and a slider over all that are kept.

import { $, html, redraw, setText } from "/ui/dom.js";
import { EVENT_KINDS, gravest } from "/ui/events.js";
import { clock, count, duration, facts, percent, plural } from "/ui/format.js";
import { select, selection } from "/ui/selection.js";
import { recorded } from "/ui/setup.js";

const slider = $("#slider");

let ids = []; // of all the steps that are kept, rising

/** The place of the chosen step, or else of the next, or else of the last. */
function place() {
  const index = ids.findIndex((id) => id >= (selection.step ?? Infinity));
  return index < 0 ? ids.length - 1 : index;
}

slider.addEventListener("input", () => select({ step: ids[slider.valueAsNumber] }, true));
$("#earlier").addEventListener("click", () => select({ step: ids[place() - 1] ?? ids[0] }));
$("#later").addEventListener("click", () => select({ step: ids[place() + 1] ?? ids.at(-1) }));
$("#newest").addEventListener("click", () => select({ step: null }));
// Not on a click, which is lost if a new step replaces the bar under the pointer.
$("#steps").addEventListener("pointerdown", ({ target }) => {
  const bar = target.closest("[data-id]");
  if (bar) select({ step: Number(bar.dataset.id) });
});

export function showTimeline(detail, events) {
  $("#timeline").inert = !detail;
  if (!detail) return clear();
  $("#timeline").hidden = !detail.step;
  if (!detail.step) return;

  ids = detail.ids;
  const index = place();
  const chosen = ids[index];
  slider.max = ids.length - 1;
  slider.value = index;
  slider.setAttribute("aria-valuetext", `step ${detail.step.step}`);
  $("#earlier").setAttribute("aria-disabled", index === 0); // `disabled` would drop the focus
  $("#later").setAttribute("aria-disabled", index === ids.length - 1);
  $("#newest").setAttribute("aria-pressed", selection.step === null);
  setText($("#timeline-summary"), plural(ids.length, recorded ? "step" : "recent step"));
  const gone = selection.step !== null && selection.step !== chosen;
  $("#gone").hidden = !gone;
  const why = recorded ? "is not in the recording" : "is no longer kept";
  setText($("#gone"), gone ? `The chosen step ${why}. This is step ${count(detail.step.step)} instead.` : "");

  const marks = events.map(({ step, kind }) => [step, kind]);
  redraw($("#steps"), [detail.bars, marks, chosen], () => drawBars(detail.bars, marks, chosen));
}

/** It keeps its place, so that the page does not jump while another session's is on its way. */
function clear() {
  setText($("#timeline-summary"), "");
  $("#gone").hidden = true;
  redraw($("#steps"), null, () => []);
  slider.max = 0;
}

function drawBars(bars, marks, chosen) {
  const top = Math.max(1, ...bars.map((bar) => bar.total_ms));
  return bars.map(({ id, step, at, total_ms, late, history }, index) => {
    const own = marks.filter(([step, kind]) => step === id && !(late && kind === "late")).map(([, kind]) => kind);
    const [name, tone] = EVENT_KINDS[gravest([...own, history])] ?? [];
    const before = bars[index - 1]?.step;
    const begins = step === 1 ? before > 1 && "a new episode" : before && step !== before + 1 && "after a gap";
    const looks = Object.entries({ late, begins, marked: name, chosen: id === chosen }).filter(([, is]) => is);
    const attributes = {
      class: looks.map(([look]) => look).join(" "),
      title: facts(`step ${count(step)}`, begins, clock(at), duration(total_ms), name),
      "data-id": id,
      "data-tone": tone ?? "",
    };
    return html("div", attributes, html("i", { style: { height: percent(total_ms / top) } }));
  });
}
