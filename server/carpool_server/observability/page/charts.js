// The charts, as SVG.

const CHART = { width: 320, height: 112, left: 42, right: 312, top: 8, bottom: 94 };

const figure = (width, height, label, ...marks) =>
  svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, ...marks);

const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

const gridLine = (y, text) => [
  svg("line", { class: "grid", x1: CHART.left, x2: CHART.right, y1: y, y2: y }),
  label(CHART.left - 6, y + 3, "end", text),
];

function sparkline(rates) {
  const peak = Math.max(0, ...rates);
  if (!peak) return null;
  const left = 120 - 2 * (rates.length - 1);
  const points = rates.map((rate, i) => `${left + 2 * i},${17 - (16 * rate) / peak}`).join(" ");
  return figure(120, 18, `At most ${amount(peak)} requests a second`,
    svg("polygon", { class: "area series-0", points: `${left},17 ${points} 120,17` }),
    svg("polyline", { class: "line series-0", points }));
}

function batchSizeChart(buckets) {
  const { left, right, top, bottom } = CHART;
  const shown = buckets.slice(0, Math.max(7, buckets.findLastIndex(({ runs }) => runs) + 1));
  const counts = shown.map(({ runs }) => runs);
  const [total, peak, step] = [sum(counts), Math.max(...counts), (right - left) / shown.length];
  const bars = shown.flatMap(({ up_to, runs }, i) => {
    const name = up_to == null ? "more" : up_to <= 2 ? `${up_to}` : `≤${up_to}`;
    const height = runs && Math.max(1, ((bottom - top) * runs) / peak);
    const box = { x: left + i * step + 3, y: bottom - height, width: step - 6, height, rx: 1.5 };
    return [
      svg("rect", { class: "mark series-0", ...box }, svg("title", {}, counted(runs, "run"))),
      label(left + (i + 0.5) * step, bottom + 14, "middle", shown.length > 9 ? up_to ?? name : name),
    ];
  });
  return figure(CHART.width, CHART.height, "Runs by their number of rows",
    gridLine(top, percent(peak / total)), gridLine(bottom, "0"), bars);
}

// A logarithmic axis from `start` to `end` in pixels, widened to whole powers of `base`.
function logAxis(values, base, start, end) {
  const log = (value) => Math.log2(value) / Math.log2(base);
  const low = Math.floor(log(Math.min(...values)) + 1e-6);
  const high = Math.max(low + 1, Math.ceil(log(Math.max(...values)) - 1e-6));
  const every = Math.ceil((high - low) / 10);
  const powers = Array.from({ length: high - low + 1 }, (_, i) => base ** (low + i));
  return {
    ticks: powers.filter((_, i) => i % every === 0),
    at: (value) => start + ((end - start) * (log(value) - low)) / (high - low),
  };
}

// Time for each row, not for each run, so that a line that falls is batching that pays.
function costChart(curves) {
  const perRow = (point) => point.seconds / point.rows;
  const all = curves.flatMap((curve) => curve.points);
  const x = logAxis([1, 8, ...all.map((point) => point.rows)], 2, CHART.left + 6, CHART.right);
  const y = logAxis(all.map(perRow), 10, CHART.bottom, CHART.top);
  const dot = (point) =>
    svg("circle", { class: "mark", cx: x.at(point.rows), cy: y.at(perRow(point)), r: 2.5 },
      svg("title", {}, `${counted(point.rows, "row")} in ${duration(point.seconds)}, ` +
        `from ${counted(point.runs, "run")}`));
  const lines = curves.map(({ points }, i) => {
    const path = points.map((point) => `${x.at(point.rows)},${y.at(perRow(point))}`).join(" ");
    return svg("g", { class: `series-${i}` },
      svg("polyline", { class: "line", points: path }), points.map(dot));
  });
  return figure(CHART.width, CHART.height, "Time for each row, by the rows in a run",
    y.ticks.flatMap((seconds) => gridLine(y.at(seconds), duration(seconds))),
    x.ticks.map((rows) => label(x.at(rows), CHART.bottom + 14, "middle", `${rows}`)),
    lines);
}

// Where one request's time went, on the scale of the longest.
function stagesBar(request, longest) {
  let x = 0;
  const stages = ["queue", "compute", "other"].map((stage) => {
    const unknown = stage === "other" ? request.seconds : 0;
    const width = (90 * (request[`${stage}_seconds`] ?? unknown)) / longest;
    x += width;
    return svg("rect", { class: `mark ${stage}`, x: x - width, width, height: 7 });
  });
  return figure(90, 7, "Time by stage", stages);
}
