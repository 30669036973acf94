// What a served version shows when it is opened.

const SLOWEST_SHOWN = 5;
const SLOW_FIGURES = ["Batch", "Queue", "Compute", "Other", "Total"];

const heading = (title, aside) => html("h2", {}, title, aside && quiet(aside));
const remark = (...text) => html("p", { class: "quiet" }, ...text);

function details(version, now, minutes) {
  const several = version.signatures.length > 1;
  const recent = version.slowest.filter((request) => now - request.time <= 60 * minutes);
  return [
    html("div", {}, version.signatures.flatMap((signature) => summary(signature, several))),
    html("div", { class: "panels" },
      signaturesPanel(version, several), batchSizePanel(version), costPanel(version, several)),
    recent.length > 0 && slowestPanel(byRun(recent).slice(0, SLOWEST_SHOWN), now),
  ];
}

function summary(signature, several) {
  return [
    html("p", { class: "summary" }, several && `${signature.name}: `, signature.summary),
    signature.note !== signature.summary && remark(signature.note),
  ];
}

function signaturesPanel(version, several) {
  const rows = (side, tensors) =>
    tensors.flatMap(({ name, type, optional }) => [
      quiet(side),
      html("code", {}, name),
      html("code", { class: "quiet" }, type, optional && " optional"),
    ]);
  const facts = [
    version.backend,
    `${counted(version.instances, "instance")}${version.isolated ? " in worker processes" : ""}`,
    version.worker_restarts && counted(version.worker_restarts, "restart"),
    version.sleeps && `put to sleep ${counted(version.sleeps, "time")}`,
    version.sequence_state_bytes && `${size(version.sequence_state_bytes)} of sequences' state`,
  ];
  return html("section", {},
    version.signatures.flatMap(({ name, inputs, outputs }) => [
      heading("Signature", several && name),
      html("div", { class: "tensors" }, rows("in", inputs), rows("out", outputs)),
    ]),
    remark(facts.filter(Boolean).join(" · ")));
}

function batchSizePanel({ batch_sizes, close_reasons, dropped }) {
  const runs = sum(batch_sizes.map((bucket) => bucket.runs));
  const batches = sum(Object.values(close_reasons));
  return html("section", {},
    heading("Rows in a run", runs && `${counted(runs, "run")} since loading`),
    runs ? batchSizeChart(batch_sizes) : remark("Nothing has run yet."),
    tally("Closed", close_reasons, (count) => percent(count / batches)),
    tally("Never ran", dropped, amount));
}

function tally(title, counts, shown) {
  const parts = Object.entries(counts)
    .sort(([, a], [, b]) => b - a)
    .map(([reason, count]) => `${words(reason)} ${shown(count)}`);
  return parts.length > 0 && remark(`${title}: ${parts.join(", ")}`);
}

function costPanel({ signatures }, several) {
  const curves = signatures
    .flatMap(({ name, cost_curves }) => cost_curves.map((curve) => ({ name, ...curve })))
    .slice(0, 6);
  const key = ({ name, tensors, row_elements }, i) =>
    html("span", { class: `state series-${i}`, title: tensors },
      quiet(several && `${name}: `, `${counted(row_elements, "element")} a row`));
  const chart = () => [costChart(curves), html("p", { class: "legend" }, curves.map(key))];
  return html("section", {},
    heading("Learned cost of a row", "by rows in the run"),
    curves.length ? chart() : remark("No cost has been learned."));
}

// Requests that shared a run were slow for one reason, so the slowest stands for them all.
function byRun(requests) {
  const runs = Map.groupBy(requests, (request) => request.compute_seconds ?? request);
  return [...runs.values()].map(([slowest, ...others]) => ({ ...slowest, others }));
}

function slowestPanel(requests, now) {
  const stage = (name) => html("span", { class: `state ${name.toLowerCase()}` }, quiet(name));
  const titles = [
    ...["When", "Id", "API", "Shapes", "Status", "Closed"].map((name) => html("th", {}, name)),
    ...["Batch", stage("Queue"), stage("Compute"), stage("Other"), "Total", ""]
      .map((name) => html("th", { class: "number" }, name)),
  ];
  const rows = requests.map((request) => slowRow(request, now, requests[0].seconds));
  return html("section", {},
    heading("Slowest requests"),
    html("table", { class: "slowest" },
      html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows)));
}

function slowRow(request, now, longest) {
  const { queue_seconds, compute_seconds, other_seconds, seconds, status, reruns } = request;
  const shapes = Object.entries(request.shapes).map(([name, shape]) => [name, `[${shape.join(", ")}]`]);
  const named = shapes.map((pair) => pair.join(" ")).join("\n");
  const when = new Date(request.time * 1000).toISOString();
  const times = [queue_seconds, compute_seconds, other_seconds, seconds].map(duration);
  return html("tr", {},
    html("td", { class: "word quiet", title: when }, `${age(now - request.time)} ago`),
    html("td", { title: request.others.map(({ id }) => id).filter(Boolean).join("\n") },
      request.id ? html("code", {}, request.id) : quiet("no id"),
      request.others.length && quiet(` +${request.others.length}`)),
    html("td", { class: "word" }, request.api),
    html("td", { title: named }, html("code", {}, [...new Set(shapes.map(([, s]) => s))].join(" "))),
    html("td", { class: status === "OK" ? "word" : "word bad" }, status),
    html("td", { class: "word" },
      words(request.close_reason ?? NOTHING), reruns && `, ${counted(reruns, "re-run")}`),
    [amount(request.batch_size), ...times].map((text, i) =>
      html("td", { class: "number", "data-title": SLOW_FIGURES[i] }, text)),
    html("td", {}, stagesBar(request, longest)));
}
