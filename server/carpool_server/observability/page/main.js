// Polls `status.json` and keeps the page in step with it. Details are fetched for open models only.
// Polling goes on while the figures are held, so the header always knows if the server has gone.

const POLL_MS = 2000;
const OVERDUE_MS = 5000;
const PATIENCE_MS = 10000;
const OPEN_AT_FIRST = 3;

let shown = null;
let shownAt = 0;
let polls = 0;
let timer = 0;

async function poll(evenIfHeld = false) {
  clearTimeout(timer);
  const turn = ++polls;
  const query = new URLSearchParams(["", ...view.opened].map((name) => ["details", name]));
  const overdue = setInterval(() => turn === polls && showHealth("bad", "No answer yet", true), OVERDUE_MS);
  try {
    const options = { headers: authorization(), signal: AbortSignal.timeout(PATIENCE_MS) };
    const reply = await fetch(`status.json?${query}`, options);
    if (reply.status === 401 && turn === polls) return signIn();
    if (!reply.ok) throw new Error(`status.json answered ${reply.status}`);
    const status = await reply.json();
    if (turn === polls) receive(status, evenIfHeld);
  } catch (error) {
    if (turn === polls) showHealth("bad", `No answer: ${error.message}`, true);
  } finally {
    clearInterval(overdue);
  }
  if (turn === polls) timer = setTimeout(pollIfSeen, POLL_MS);
}

function signIn() {
  showHealth("warn", "Needs a token");
  askForToken(() => poll(true));
}

function pollIfSeen() {
  if (!document.hidden) return poll();
  showHealth("quiet", "Not checked while hidden", true);
  document.addEventListener("visibilitychange", () => poll(), { once: true });
}

// Redrawing would take away the text that someone is about to copy.
function whyHeld() {
  if (byId("paused").checked) return "paused";
  const selection = getSelection();
  const at = selection.anchorNode instanceof Text ? selection.anchorNode.parentElement : selection.anchorNode;
  const isRedrawn = at && !at.closest(".call, .tools") && selection.containsNode(byId("figures"), true);
  return isRedrawn && selection.toString().trim() ? "held while text is selected" : "";
}

function receive(status, evenIfHeld) {
  const { server, models } = status;
  if (server.not_ready) showHealth("warn", `Not ready: ${server.not_ready}`);
  else if (server.source_errors.length) showHealth("warn", "Ready, but a source of models has an error");
  else showHealth("good", "Ready");
  if (shown && whyHeld() && !evenIfHeld) return;
  const first = !shown?.models.length && !location.hash;
  [shown, shownAt] = [status, Date.now()];
  if (first && models.length && models.length <= OPEN_AT_FIRST) {
    for (const { name } of models) view.opened.add(name);
    poll(true);
  }
  showServer(status);
  showModels(status);
  showAge();
  if (view.scrollTo && scrollToModel(view.scrollTo)) view.scrollTo = null;
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showHealth(tone, text, stale = false) {
  byId("health").className = `state ${tone}`;
  setText(byId("health"), text);
  document.body.classList.toggle("stale", stale);
}

function showAge() {
  if (!shown) return;
  const [ms, why] = [Date.now() - shownAt, whyHeld()];
  byId("age").className = why || ms > OVERDUE_MS ? "warn" : "quiet";
  setText(byId("age"), `Updated ${age(ms / 1000)} ago${why && `, ${why}`}`);
}

function changeView(changes) {
  Object.assign(view, changes);
  writeView();
  if (shown) showModels(shown);
}

function toggle(name) {
  const { opened } = view;
  if (!opened.delete(name)) opened.add(name);
  if (opened.size > MOST_OPEN) opened.delete([...opened][0]);
  changeView({});
  if (opened.has(name)) poll(true);
}

for (const button of sorters) {
  const sort = button.dataset.key;
  button.addEventListener("click", () => changeView({ sort, reverse: sort === view.sort && !view.reverse }));
}
byId("filter").addEventListener("input", ({ target }) => changeView({ filter: target.value }));
byId("minutes").addEventListener("input", () => changeView({}));
addEventListener("hashchange", () => {
  readView();
  poll(true);
});
history.scrollRestoration = "manual";
setInterval(showAge, 250);
readView();
// A poll that is sure to be refused would show as a caller's failure.
const wasRefused = performance.getEntriesByType("navigation")[0]?.responseStatus === 401;
if (wasRefused && !authorization().Authorization) signIn();
else poll();
