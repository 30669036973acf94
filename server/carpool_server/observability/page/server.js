// The server as a whole: its figures, and what is wrong that no model's row would show.

const MOST_NAMED = 8;
const TURNED_AWAY = {
  token: "for a missing or wrong token",
  streams: "because too many streams were open",
  decoding: "because too many large requests waited to be decoded",
  bytes: "because too many bytes were in flight",
  connections: "because there were too many connections",
};

function showServer({ server, models }) {
  byId("about").textContent = `version ${server.version} · up ${age(server.uptime_seconds)}`;
  const vital = (name, value, unit, alarming) =>
    html("div", {}, html("dt", {}, name),
      html("dd", alarming ? { class: "bad" } : {}, value, unit && html("small", {}, unit)));
  const { throttled_share: throttled, lane_share: lane, gc_share: gc } = server;
  const { memory_used_bytes: used, memory_budget_bytes: budget } = server;
  byId("vitals").replaceChildren(
    vital("Requests", amount(server.requests_per_second), "/s"),
    vital("Failed", amount(server.failures_per_second), "/s", server.failures_per_second > 0),
    vital("Server CPU", server.cpu_cores.toFixed(1), "cores"),
    vital("Memory", used ? size(used) : NOTHING, budget && `of ${size(budget)}`, budget && used > budget),
    ...server.pools.map(({ name, threads, busy_threads, running }) =>
      vital(`Pool ${name}`, percent(Math.min(1, busy_threads / threads)), `${running} of ${threads} running`)),
    vital("gRPC lane", percent(lane), "busy", lane > 0.9),
    vital("Garbage collection", percent(gc), "", gc > 0.1),
    vital("CPU throttled", throttled == null ? NOTHING : percent(throttled), "", throttled > 0.01));
  byId("notices").replaceChildren(...[
    ...server.source_errors.map((error) => html("p", { class: "bad" }, error)),
    troubled(models),
    ...server.turned_away.map(({ reason, count, time }) =>
      failureLine(`${counted(count, "call")} turned away ${TURNED_AWAY[reason]}`, "", server.time - time)),
    ...failureLines(server.failures, server.time),
  ].filter(Boolean));
}

function troubled(models) {
  const isTroubled = (model) => rowsOf(model).some((row) => row.errors.length);
  const names = models.filter(isTroubled).map(({ name }) => name).sort(byName);
  const links = names.slice(0, MOST_NAMED).flatMap((name) => [", ", linkTo(name)]).slice(1);
  return names.length > 0 && html("p", {}, html("span", { class: "bad" }, "With errors: "), links,
    names.length > MOST_NAMED && ` and ${names.length - MOST_NAMED} more`);
}

// They stay, but are red only for a minute.
const failureLine = (what, why, secondsAgo) =>
  html("p", { class: "failure" }, html("span", { class: secondsAgo < 60 ? "bad" : "quiet" }, what),
    quiet(`, last ${age(secondsAgo)} ago`), why && `: ${why}`);

const failureLines = (failures, now, shownVersion) =>
  failures.map(({ status, count, time, reason, version }) => {
    const where = version != null && version !== shownVersion ? ` (on v${version})` : "";
    return failureLine(`${amount(count)} failed as ${status}`, reason + where, now - time);
  });
