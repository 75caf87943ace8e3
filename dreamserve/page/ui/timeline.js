// The way back through a session: a bar for each step near the chosen one, and a slider over all that are kept.

import { $, html, redraw, setText } from "/ui/dom.js";
import { EVENT_KINDS } from "/ui/events.js";
import { clock, count, duration, facts, percent, plural } from "/ui/format.js";
import { select, selection } from "/ui/selection.js";
import { recorded } from "/ui/setup.js";

const slider = $("#slider");

let kept; // the ids of the first and the last step

const within = (id) => Math.min(Math.max(id, kept.first), kept.last);
const current = () => within(selection.step ?? kept.last);

slider.addEventListener("input", () => select({ step: kept.first + slider.valueAsNumber }, true));
$("#earlier").addEventListener("click", () => select({ step: within(current() - 1) }));
$("#later").addEventListener("click", () => select({ step: within(current() + 1) }));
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

  kept = detail;
  const [chosen, steps] = [current(), detail.last - detail.first + 1];
  slider.max = steps - 1;
  slider.value = chosen - detail.first;
  slider.setAttribute("aria-valuetext", `step ${detail.step.step}`);
  $("#earlier").setAttribute("aria-disabled", chosen === detail.first); // `disabled` would drop the focus
  $("#later").setAttribute("aria-disabled", chosen === detail.last);
  $("#newest").setAttribute("aria-pressed", selection.step === null);
  const gone = selection.step !== null && selection.step !== chosen && "the chosen step is no longer kept";
  setText($("#timeline-summary"), facts(plural(steps, recorded ? "step" : "recent step"), gone));

  const marks = events.map(({ step, kind }) => [step, kind]);
  redraw($("#steps"), [detail.bars, marks, chosen], () => drawBars(detail.bars, marks, chosen));
}

/** It keeps its place, so that the page does not jump while another session's is on its way. */
function clear() {
  setText($("#timeline-summary"), "");
  redraw($("#steps"), null, () => []);
  slider.max = 0;
}

function drawBars(bars, marks, chosen) {
  const top = Math.max(1, ...bars.map((bar) => bar.total_ms));
  return bars.map(({ id, step, at, total_ms, late }, index) => {
    const own = marks.filter(([step, kind]) => step === id && !(late && kind === "late")).map(([, kind]) => kind);
    const [name, tone] = EVENT_KINDS[Object.keys(EVENT_KINDS).find((kind) => own.includes(kind))] ?? [];
    const begins = index > 0 && step !== bars[index - 1].step + 1 && (step === 1 ? "a new episode" : "after a gap");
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
