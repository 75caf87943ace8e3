import { apiKey } from "/ui/api.js";
import { $ } from "/ui/dom.js";
import { lock } from "/ui/setup.js";
import { showHealth } from "/ui/status.js";

const POSSIBLE_KEY = /^[!-~]+$/; // the server accepts no others, and a header could not carry them
const WRONG = `That ${lock === "token" ? "token" : "key"} is wrong.`;

/** Shows the form in place of the page, until a key is entered. A key held until now counts as refused. */
export async function askForKey() {
  const form = $("#unlock");
  showHealth("Locked");
  if (lock === "token") {
    form.querySelector("h2").textContent = "This server needs the token that it printed in its log";
    $("#key").placeholder = $("#key").ariaLabel = "Token";
  }
  $("#key-error").textContent = apiKey.get() ? WRONG : "";
  apiKey.forget();
  $("main").hidden = $("#unreachable").hidden = true;
  form.hidden = false;
  $("#key").focus();

  let key;
  while (!POSSIBLE_KEY.test((key = await submission(form)))) $("#key-error").textContent = WRONG;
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
