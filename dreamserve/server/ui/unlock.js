import { apiKey } from "/ui/api.js";
import { $ } from "/ui/dom.js";
import { showHealth } from "/ui/status.js";

const POSSIBLE_KEY = /^[!-~]+$/; // the server accepts no others, and a header could not carry them
const WRONG = "That key is wrong.";

/** Shows the form in place of the page, until a key is entered. A key held until now counts as refused. */
export async function askForKey() {
  const form = $("#unlock");
  showHealth("Locked");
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
