// The action chunk: a small plot for each column, which starts from the current pose where the robot sends one.

import { $, html, redraw, setText, svg } from "/ui/dom.js";
import { decimal, duration, facts, plural } from "/ui/format.js";

const MIN_RANGE = 0.01; // so that a joint at rest looks at rest

export function showActions({ columns, pose, actions, unused_rows, chunk_seconds }) {
  const size = plural(actions.length, "action") + (chunk_seconds ? ` over ${duration(1000 * chunk_seconds)}` : "");
  setText($("#chunk-size"), facts(size, unused_rows && `after a first frame of ${unused_rows} rows that is not run`));
  const plot = (name, column) => drawPlot(name, pose[column], actions.map((action) => action[column]));
  redraw($("#actions"), [columns, pose, actions], () => (actions.length ? columns.map(plot) : []));
}

function drawPlot(name, pose, targets) {
  const hasPose = pose !== null;
  const values = hasPose ? [pose, ...targets] : targets;
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const y = (value) => 0.5 - (value - (low + high) / 2) / Math.max(high - low, MIN_RANGE);
  const points = values.map((value, index) => `${index},${y(value).toFixed(4)}`);
  const width = Math.max(1, values.length - 1);

  const marks = [svg("polyline", { points: points.join(" ") })];
  if (hasPose) {
    marks.unshift(svg("path", { class: "level", d: `M${points[0]}H${width}` }));
    marks.push(svg("path", { class: "pose", d: `M${points[0]}h0` }));
  }
  const travel = `${decimal(values[0])} → ${decimal(values.at(-1))}`;
  return html(
    "figure",
    {},
    html("figcaption", {}, html("b", {}, name), html("span", {}, travel)),
    html("div", { class: "range" }, html("span", {}, decimal(high)), html("span", {}, decimal(low))),
    svg("svg", { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", "aria-hidden": true }, ...marks),
  );
}
