// What is open, filtered and sorted. It lives in the address, so a reload or a link keeps it.

// Their names travel in the URL of `status.json`, which servers limit.
const MOST_OPEN = 20;
const sorters = [...document.querySelectorAll("button[data-key]")];
const view = { opened: new Set(), filter: "", sort: "name", reverse: false, scrollTo: null };

function readView() {
  const given = new URLSearchParams(location.hash.slice(1));
  const known = sorters.some((button) => button.dataset.key === given.get("sort"));
  view.opened = new Set(given.getAll("model").slice(-MOST_OPEN));
  view.filter = byId("filter").value = given.get("filter") ?? "";
  view.sort = known ? given.get("sort") : "name";
  view.reverse = given.has("reverse");
  view.scrollTo = [...view.opened].at(-1);
}

function writeView() {
  const pairs = [...view.opened].map((name) => ["model", name]);
  if (view.filter) pairs.push(["filter", view.filter]);
  if (view.sort !== "name") pairs.push(["sort", view.sort]);
  if (view.reverse) pairs.push(["reverse", 1]);
  history.replaceState(null, "", `#${new URLSearchParams(pairs)}`);
}

const linkTo = (name) => html("a", { href: `#${new URLSearchParams({ model: name })}` }, name);
const byName = new Intl.Collator("en", { numeric: true }).compare;

// Each group is the rows of one model, which stay together. Figures go largest first.
function sorted(groups) {
  const figure = (rows) => {
    const values = rows.map((row) => row[view.sort] ?? 0);
    return /_per_second|queued/.test(view.sort) ? sum(values) : Math.max(...values);
  };
  groups.sort((a, b) => (view.sort !== "name" && figure(b) - figure(a)) || byName(a[0].name, b[0].name));
  return view.reverse ? groups.reverse() : groups;
}

function showSort() {
  const order = (view.sort === "name") !== view.reverse ? "ascending" : "descending";
  for (const { dataset, parentElement } of sorters) {
    if (dataset.key === view.sort) parentElement.setAttribute("aria-sort", order);
    else parentElement.removeAttribute("aria-sort");
  }
}
