// Polls `status.json` and keeps the page in step with it. Details are fetched for open models only.

const POLL_MS = 2000;
const PATIENCE_MS = 10000;
const OPEN_AT_FIRST = 3;
// Their names travel in the URL, which servers limit.
const MOST_OPEN = 20;
const TONES = { ready: "good", failed: "bad", loading: "warn", unloading: "quiet", unloaded: "quiet" };

const opened = new Set(new URLSearchParams(location.hash.slice(1)).getAll("model"));
const bodies = new Map();
let sortKey = "name";
let latest = null;
let polls = 0;
let timer = 0;

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const query = new URLSearchParams(["", ...opened].map((name) => ["details", name]));
  try {
    const options = { headers: authorization(), signal: AbortSignal.timeout(PATIENCE_MS) };
    const reply = await fetch(`status.json?${query}`, options);
    if (reply.status === 401 && turn === polls) {
      showHealth("warn", "Needs a token");
      return askForToken(poll);
    }
    if (!reply.ok) throw new Error(`status.json answered ${reply.status}`);
    const status = await reply.json();
    if (turn === polls) receive(status);
  } catch (error) {
    if (turn === polls) showHealth("bad", `No answer: ${error.message}`, true);
  }
  if (turn === polls) timer = setTimeout(pollIfWanted, POLL_MS);
}

// Redrawing would take away the text that someone is about to copy.
function pollIfWanted() {
  const held = document.hidden || byId("paused").checked || !getSelection().isCollapsed;
  if (held) timer = setTimeout(pollIfWanted, POLL_MS / 4);
  else poll();
}

function receive(status) {
  const first = !latest?.models.length && !location.hash;
  latest = status;
  if (first && status.models.length && status.models.length <= OPEN_AT_FIRST) {
    for (const { name } of status.models) opened.add(name);
    poll();
  }
  showServer(status);
  showModels();
}

function showHealth(tone, text, stale = false) {
  const health = byId("health");
  health.className = `state ${tone}`;
  if (health.textContent !== text) health.textContent = text;
  document.body.classList.toggle("stale", stale);
}

function showServer({ server, models }) {
  if (server.not_ready) showHealth("warn", `Not ready: ${server.not_ready}`);
  else showHealth("good", "Ready");
  byId("about").textContent = `version ${server.version} · up ${age(server.uptime_seconds)}`;
  const total = (key) =>
    server.unrouted_per_second + sum(models.flatMap((m) => m.versions.map((v) => v[key] ?? 0)));
  const vital = (name, value, unit, alarming) =>
    html("div", {}, html("dt", {}, name),
      html("dd", alarming ? { class: "bad" } : {}, value, unit && html("small", {}, unit)));
  const { throttled_share: throttled, lane_share: lane, gc_share: gc } = server;
  const failed = total("failures_per_second");
  byId("vitals").replaceChildren(
    vital("Requests", amount(total("requests_per_second")), "/s"),
    vital("Failed", amount(failed), "/s", failed > 0),
    vital("Server CPU", server.cpu_cores.toFixed(1), "cores"),
    ...server.pools.map(({ name, threads, busy_threads }) =>
      vital(`Pool ${name}`, percent(Math.min(1, busy_threads / threads)), `of ${counted(threads, "thread")}`)),
    vital("gRPC lane", percent(lane), "busy", lane > 0.9),
    vital("Garbage collection", percent(gc), "", gc > 0.1),
    vital("CPU throttled", throttled == null ? NOTHING : percent(throttled), "", throttled > 0.01));
}

// A row for each version, or one for a model that has none.
function rowsOf(model) {
  const live = model.versions.filter(({ state }) => state !== "unloaded");
  const none = { state: model.error ? "failed" : model.versions.length ? "unloaded" : "loading" };
  return (live.length ? live : [none]).map((version, i) => ({
    ...version,
    name: model.name,
    key: `${model.name}/${version.version}`,
    errors: [...new Set([i === 0 && model.error, version.error])].filter(Boolean),
    tags: [
      version.version != null && `v${version.version}`,
      live.length > 1 && version.version === model.default_version && "default",
      ...Object.keys(model.labels).filter((label) => model.labels[label] === version.version),
    ].filter(Boolean),
  }));
}

function showModels() {
  if (!latest) return;
  const wanted = byId("filter").value.trim().toLowerCase();
  const models = latest.models.filter(({ name }) => name.toLowerCase().includes(wanted));
  // They come in order of name, and sorting is stable. What needs attention goes first.
  const rank = (row) => (sortKey === "name" ? row.errors.length > 0 : (row[sortKey] ?? -1));
  const rows = models.flatMap(rowsOf).sort((a, b) => rank(b) - rank(a));
  const keys = new Set(rows.map(({ key }) => key));
  for (const [key, body] of bodies) {
    if (!keys.has(key)) {
      body.remove();
      bodies.delete(key);
    }
  }
  let previous = byId("models").tHead;
  for (const row of rows) {
    if (!bodies.has(row.key)) bodies.set(row.key, new Body(row.name));
    const body = bodies.get(row.key);
    body.show(row);
    if (previous.nextElementSibling !== body.element) previous.after(body.element);
    previous = body.element;
  }
  const all = counted(latest.models.length, "model");
  byId("count").textContent = wanted ? `${models.length} of ${all}` : all;
}

// One version's part of the table. Its button lasts, so that it keeps the keyboard's focus.
class Body {
  constructor(name) {
    this.button = html("button", {}, name);
    this.tags = quiet();
    this.brief = html("tr", { class: "brief" }, html("td", {}, this.button, this.tags));
    this.more = html("td", { colspan: 10 });
    this.element = html("tbody", {}, this.brief, html("tr", { class: "more" }, this.more));
    this.brief.addEventListener("click", () => toggle(name));
    // Drawing hundreds of rows at every poll is slow, so one out of sight waits until it is near.
    this.near = true;
    this.watcher = new IntersectionObserver((changes) => {
      this.near = changes.at(-1).isIntersecting;
      if (this.waiting) this.show(this.waiting);
    }, { rootMargin: "50%" });
    this.watcher.observe(this.element);
  }

  remove() {
    this.watcher.disconnect();
    this.element.remove();
  }

  show(row) {
    this.waiting = this.near ? null : row;
    if (!this.near) return;
    const open = opened.has(row.name);
    this.button.setAttribute("aria-expanded", open);
    this.tags.textContent = row.tags.join(" · ");
    while (this.brief.cells.length > 1) this.brief.deleteCell(1);
    this.brief.append(...briefCells(row));
    const errors = row.errors.map((error) => html("pre", { class: "bad" }, error));
    const more = open && row.slowest ? details(row, latest.server.time, byId("minutes").value) : [];
    this.more.replaceChildren(...errors, ...more.filter(Boolean));
  }
}

function briefCells(row) {
  const number = (value, text, tone = "") =>
    html("td", { class: `number ${value ? tone : "quiet"}` }, text(value));
  const signatures = row.signatures ?? [];
  const gain = Math.max(0, ...signatures.map((signature) => signature.gain));
  const modes = new Set(signatures.map(({ mode }) => (mode === "batch" ? "on" : mode)));
  const mode = row.backend === "graph" ? "pipeline" : [...modes].join(", ") || NOTHING;
  const title = signatures.map((signature) => signature.summary).join("\n");
  return [
    html("td", {}, html("span", { class: `state ${TONES[row.state]}` }, row.state)),
    html("td", {}, sparkline(row.history ?? [])),
    number(row.requests_per_second, amount),
    number(row.failures_per_second, amount, "bad"),
    number(row.p50_seconds, duration),
    number(row.p99_seconds, duration),
    number(row.queued_rows, amount),
    number(row.rows_per_run, amount),
    html("td", { class: gain ? "number" : "number quiet", title }, gain ? `${gain.toFixed(1)}×` : mode),
  ];
}

function toggle(name) {
  if (!opened.delete(name)) opened.add(name);
  if (opened.size > MOST_OPEN) opened.delete([...opened][0]);
  history.replaceState(null, "", `#${new URLSearchParams([...opened].map((n) => ["model", n]))}`);
  showModels();
  if (opened.has(name)) poll();
}

const sorters = document.querySelectorAll("button[data-key]");
for (const button of sorters) {
  button.addEventListener("click", () => {
    sortKey = button.dataset.key;
    for (const other of sorters) other.parentElement.removeAttribute("aria-sort");
    button.parentElement.setAttribute("aria-sort", sortKey === "name" ? "ascending" : "descending");
    showModels();
  });
}
byId("filter").addEventListener("input", showModels);
byId("minutes").addEventListener("input", showModels);
poll();
