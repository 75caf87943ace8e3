import { apiKey } from "/ui/api.js";
import { $ } from "/ui/dom.js";
import { showHealth } from "/ui/status.js";

const POSSIBLE_KEY = /^[!-~]+$/; // the server accepts no others, and a header could not carry them

/** Shows the form in place of the page, until a key is entered. A key held until now counts as refused. */
export async function askForKey() {
  const form = $("#unlock");
  const { lock } = await import(`/ui/setup.js?${Date.now()}`); // again, since a restart may have changed it
  const isToken = lock === "token";
  const wrong = `That ${isToken ? "token" : "key"} is wrong.`;
  showHealth("Locked");
  const needed = isToken ? "the token that it printed in its log" : "its API key";
  form.querySelector("h2").textContent = `This server needs ${needed}`;
  $("#key").placeholder = $("#key").ariaLabel = isToken ? "Token" : "API key";
  $("#key-error").textContent = apiKey.get() ? wrong : "";
  apiKey.forget();
  $("main").hidden = $("#unreachable").hidden = true;
  form.hidden = false;
  $("#key").focus();

  let key;
  while (!POSSIBLE_KEY.test((key = await submission(form)))) $("#key-error").textContent = wrong;
  apiKey.set(key);
  form.hidden = true;
  showHealth("Connecting");
}

function submission(form) {
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve($("#key").value.trim());
      form.reset();
    };
  });
}
