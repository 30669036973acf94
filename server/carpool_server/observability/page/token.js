// The bearer token, if the server wants one. It stays in this tab, and goes only into a header.

const TOKEN_KEY = `carpool-token ${location.pathname}`;

// A browser that blocks cookies throws at the mention of storage. The token then lasts until a reload.
const storage = (() => {
  try {
    return sessionStorage;
  } catch {
    return {};
  }
})();

function authorization() {
  const token = storage[TOKEN_KEY];
  document.body.classList.toggle("with-token", Boolean(token));
  return token ? { Authorization: `Bearer ${token}` } : {};
}

function askForToken(then) {
  const form = byId("sign-in");
  byId("refused").hidden = !storage[TOKEN_KEY];
  delete storage[TOKEN_KEY];
  document.body.classList.remove("with-token");
  form.hidden = false;
  byId("token").focus();
  form.onsubmit = (event) => {
    event.preventDefault();
    storage[TOKEN_KEY] = byId("token").value.trim();
    form.reset();
    form.hidden = true;
    then();
  };
}

byId("forget").addEventListener("click", () => {
  delete storage[TOKEN_KEY];
  location.reload();
});
