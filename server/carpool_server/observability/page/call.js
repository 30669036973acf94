// How to call a version, and a box to try it in. It is drawn once, so what is typed in it lasts.

const REPLY_SHOWN = 2000;

function callPanel({ name, example, signatures }, server) {
  const root = new URL(".", location.href).href.slice(0, -1);
  const grpc = server.grpc_port ? `${location.hostname}:${server.grpc_port}` : null;
  const addresses = html("div", { class: "addresses" },
    quiet("REST"), html("code", {}, root + (example?.path ?? `/v1/models/${name}:predict`)),
    grpc ? [quiet("gRPC"), html("code", {}, grpc)] : []);
  if (!example) {
    const instead = signatures ? remark("JSON cannot carry its tensors.") : loadOffer(name);
    return [heading("Call it"), addresses, instead];
  }
  const hasToken = "Authorization" in authorization();
  const curl = example.curl
    .replace("{root}", () => root.replaceAll("'", "%27"))
    .replace("curl -sS", () => `curl -sS${hasToken ? ' -H "Authorization: Bearer $TOKEN"' : ""}`);
  const options = [server.grpc_tls && ", tls=Tls()", hasToken && ', token=os.environ["TOKEN"]'].filter(Boolean);
  const python = (hasToken ? "import os\n" : "") +
    `from carpool_client import Client${server.grpc_tls ? ", Tls" : ""}\n` +
    example.python.replace("{address}", () => JSON.stringify(grpc) + options.join(""));
  return [
    heading("Call it", `with made-up values${hasToken ? ", and your token in $TOKEN" : ""}`),
    html("div", { class: "panels" },
      html("section", {}, addresses, copyable("curl", curl), grpc && copyable("Python", python)),
      tryBox(root + example.path, example)),
  ];
}

// Describing a model loads it, and the next poll then shows what came of that.
function loadOffer(name) {
  const button = html("button", { class: "link" }, "Load it now");
  button.addEventListener("click", async () => {
    button.textContent = "Loading";
    await fetch(`v2/models/${name}`, { headers: authorization() }).catch(() => {});
    button.textContent = "Load it now";
    poll(true);
  });
  return remark("A request to copy and try is shown once it has loaded. ", button);
}

function copyable(name, text) {
  const code = html("code", {}, text);
  const button = html("button", { class: "link", "aria-label": `Copy the ${name} request` }, "Copy");
  // The clipboard's own interface is only for HTTPS and localhost.
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(code);
    if (document.execCommand("copy")) button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return html("div", { class: "copyable" }, quiet(name), button, code);
}

function tryBox(url, { fields, filled }) {
  const nested = (value, [size, ...rest]) => (size == null ? value : Array(size).fill(nested(value, rest)));
  const inputs = Object.entries(filled).map(([name, [value, shape]]) => [name, nested(value, shape)]);
  const body = html("textarea", { rows: 4, spellcheck: false, "aria-label": "Request to try" });
  body.value = JSON.stringify(inputs.length ? { ...fields, inputs: Object.fromEntries(inputs) } : fields);
  const send = html("button", { class: "send" }, "Send");
  const outcome = quiet("This is a real request.");
  const answer = html("code", { class: "answer" });
  send.addEventListener("click", async () => {
    const began = performance.now();
    outcome.className = "quiet";
    outcome.textContent = "Waiting for the answer";
    answer.textContent = "";
    try {
      const headers = { ...authorization(), "Content-Type": "application/json" };
      const reply = await fetch(url, { method: "POST", headers, body: body.value });
      const text = await reply.text();
      outcome.className = reply.ok ? "good" : "bad";
      const [took, version] = [(performance.now() - began) / 1000, reply.headers.get("X-Model-Version")];
      outcome.textContent = `${reply.status} after ${duration(took)}${version ? `, from v${version}` : ""}`;
      answer.textContent = text.length > REPLY_SHOWN ? `${text.slice(0, REPLY_SHOWN)}…` : text;
    } catch (error) {
      outcome.className = "bad";
      outcome.textContent = `No answer: ${error.message}`;
    }
  });
  return html("section", { class: "try" }, body, html("div", { "aria-live": "polite" }, send, outcome), answer);
}
