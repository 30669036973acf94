// The table of models, with a row for each version.

const TONES = { ready: "good", failed: "bad", loading: "warn", "old copy": "warn", withdrawn: "bad" };
const ANSWERING = ["ready", "sleeping"];
const ASLEEP = "It is not loaded. Its next request waits while it loads.";
const bodies = new Map();

// One row for a model that has no version. The first row also has what belongs to no version.
function rowsOf(model) {
  const live = model.versions.filter(({ state }) => state !== "unloaded");
  const serving = live.filter(({ state }) => ANSWERING.includes(state)).map(({ version }) => `v${version}`);
  const none = { state: model.error ? "failed" : model.versions.length ? "unloaded" : "loading" };
  const rowFor = (failure) => Math.max(0, live.findIndex(({ version }) => version === failure.version));
  const still = (text) => (serving.length ? `${text}\n` : "");
  return (live.length ? live : [none]).map((version, i) => {
    const isOldCopy = ANSWERING.includes(version.state) && version.error;
    const plusUnserved = (rate) => (i === 0 && model.unserved_per_second ? (rate ?? 0) + model.unserved_per_second : rate);
    const asBefore = `${serving.join(" and ")} still ${serving.length > 1 ? "serve" : "serves"}`;
    const preface = isOldCopy
      ? "Its new files did not load, so the old copy still serves."
      : `This version cannot answer; ${asBefore}.`;
    return {
      ...version,
      name: model.name,
      key: `${model.name}/${version.version}`,
      state: version.withdrawn ? "withdrawn" : isOldCopy ? "old copy" : version.state,
      requests_per_second: plusUnserved(version.requests_per_second),
      failures_per_second: plusUnserved(version.failures_per_second),
      failures: model.failures.filter((failure) => rowFor(failure) === i),
      errors: [
        i === 0 && model.error && model.error !== version.error &&
          still(`The old copy of ${asBefore}, in spite of this:`) + model.error,
        version.error && still(preface) + version.error,
        version.withdrawn && `Withdrawn from the rollout: ${version.withdrawn}`,
      ].filter(Boolean),
      tags: [
        version.version != null && `v${version.version}`,
        version.traffic_share != null
          ? `${percent(version.traffic_share)} of traffic`
          : live.length > 1 && version.version === model.default_version && "default",
        ...Object.keys(model.labels).filter((label) => model.labels[label] === version.version),
        version.live_streams && counted(version.live_streams, "stream"),
        version.live_sequences && counted(version.live_sequences, "sequence"),
        version.longest_run_seconds >= 1 && `in a run for ${age(version.longest_run_seconds)}`,
      ].filter(Boolean),
    };
  });
}

function showModels({ server, models: all }) {
  const wanted = view.filter.trim().toLowerCase();
  const models = all.filter(({ name }) => name.toLowerCase().includes(wanted));
  const rows = sorted(models.map(rowsOf)).flat();
  const keys = new Set(rows.map(({ key }) => key));
  for (const [key, body] of bodies) {
    if (!keys.has(key)) {
      body.remove();
      bodies.delete(key);
    }
  }
  const focused = document.activeElement;
  let previous = byId("models").tHead;
  for (const row of rows) {
    if (!bodies.has(row.key)) bodies.set(row.key, new Body(row.name));
    const body = bodies.get(row.key);
    body.show(row, server);
    if (previous.nextElementSibling !== body.element) previous.after(body.element);
    previous = body.element;
  }
  // An element that is moved loses the focus.
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  showSort();
  const count = counted(all.length, "model");
  byId("count").textContent = wanted ? `${models.length} of ${count}` : count;
}

function scrollToModel(name) {
  const matching = [...bodies.values()].filter((body) => body.name === name);
  for (const body of matching) body.wake(true);
  const elements = matching.map(({ element }) => element);
  [...byId("models").tBodies].find((element) => elements.includes(element))?.scrollIntoView();
  return matching.length > 0;
}

// One version's part of the table. Its button lasts, so that it keeps the keyboard's focus.
class Body {
  constructor(name) {
    this.name = name;
    this.button = html("button", {}, name);
    this.tags = quiet();
    this.brief = html("tr", { class: "brief" }, html("td", {}, this.button, this.tags));
    this.more = html("div", {});
    this.call = html("div", { class: "call" });
    const below = html("tr", { class: "more" }, html("td", { colspan: 10 }, this.more, this.call));
    this.element = html("tbody", {}, this.brief, below);
    this.brief.addEventListener("click", () => toggle(name));
    // Drawing hundreds of rows at every poll is slow, so one out of sight waits until it is near.
    this.near = true;
    const onChange = (changes) => this.wake(changes.at(-1).isIntersecting);
    this.watcher = new IntersectionObserver(onChange, { rootMargin: "50%" });
    this.watcher.observe(this.element);
  }

  wake(near) {
    this.near = near;
    if (this.waiting) this.show(...this.waiting);
  }

  remove() {
    this.watcher.disconnect();
    this.element.remove();
  }

  show(row, server) {
    this.waiting = this.near ? null : [row, server];
    if (!this.near) return;
    const open = view.opened.has(row.name);
    this.button.setAttribute("aria-expanded", open);
    this.tags.textContent = row.tags.join(" · ");
    while (this.brief.cells.length > 1) this.brief.deleteCell(1);
    this.brief.append(...briefCells(row));
    const errors = row.errors.map((error) => html("pre", { class: "bad" }, error));
    const failures = row.failures.length > 0 && html("div", {}, failureLines(row.failures, server.time, row.version));
    const inDetail = open && Boolean(row.slowest);
    const more = inDetail ? details(row, server.time, byId("minutes").value) : [];
    const asleep = open && row.state === "sleeping" && remark(ASLEEP);
    this.more.replaceChildren(...[...errors, failures, asleep, ...more].filter(Boolean));
    this.call.hidden = !(inDetail || asleep);
    const example = JSON.stringify([row.example, inDetail]);
    if (!this.call.hidden && this.example !== example) {
      this.example = example;
      this.call.replaceChildren(...callPanel(row, server));
    }
  }
}

function briefCells(row) {
  const number = (title, value, text, tone = "") =>
    html("td", { class: `number ${value ? tone : "quiet"}`, "data-title": title }, text(value));
  const signatures = row.signatures ?? [];
  const gain = Math.max(0, ...signatures.map((signature) => signature.gain));
  const modes = new Set(signatures.map(({ mode }) => (mode === "batch" ? "on" : mode)));
  const mode = row.backend === "graph" ? "pipeline" : [...modes].join(", ") || NOTHING;
  const batching = number("Batching", gain, () => (gain ? `${gain.toFixed(1)}×` : mode));
  batching.title = signatures.map((signature) => signature.summary).join("\n");
  return [
    html("td", {}, html("span", { class: `state ${TONES[row.state] ?? "quiet"}` }, row.state)),
    html("td", {}, sparkline(row.history ?? [])),
    number("Requests/s", row.requests_per_second, amount),
    number("Failed/s", row.failures_per_second, amount, "bad"),
    number("p50", row.p50_seconds, duration),
    number("p99", row.p99_seconds, duration),
    number("Queued", row.queued_rows, amount),
    number("Rows/run", row.rows_per_run, amount),
    batching,
  ];
}
