// Sends every form as JSON, with the header that proves that it comes from this page.
import { parse } from "./live.js";

const root = new URL(document.documentElement.dataset.root, location.href);
// A request that got no answer is repeated under the same key, so that it cannot run twice.
const unanswered = new Map();
let toastTimer;

export function handleForms() {
  document.addEventListener("submit", (event) => {
    event.preventDefault();
    const form = event.target;
    const url = event.submitter?.getAttribute("formaction") ?? form.getAttribute("action");
    if (!form.ariaBusy) submit(form, url, valuesOf(form));
  });
  // If the focus stayed on the button, the first space that is typed would close the form.
  document.addEventListener("click", (event) => {
    const asking = event.target.closest(".asking:not([open]) > summary")?.parentElement;
    const field = asking?.querySelector("textarea, input:not([type=checkbox], [hidden])");
    if (!field) return;
    event.preventDefault();
    asking.open = true;
    field.focus();
  });
  document.addEventListener("keydown", (event) => {
    const asking = event.target.closest?.(".asking");
    if (event.key === "Escape" && asking) {
      asking.open = false;
      asking.querySelector("summary").focus();
    } else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.target.form?.querySelector("button").click();
    }
  });
  // Only what has been previewed can be run.
  document.getElementById("new-plan")?.addEventListener("input", () => allowRunning(false));
}

export async function signInWithLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  try {
    await post(new URL("sign-in", root), { code });
    location.reload();
  } catch (error) {
    const form = document.getElementById("sign-in");
    if (form) showError(form, error.message);
    else toast(error.message);
  }
}

function valuesOf(form) {
  const values = {};
  for (const field of form.querySelectorAll("[name]")) {
    const text = field.nodeName === "INPUT" ? field.value.trim() : field.value;
    if (field.type === "checkbox") values[field.name] = field.checked;
    else if (text) values[field.name] = field.type === "number" ? Number(text) : text;
  }
  return values;
}

async function submit(form, url, values) {
  form.querySelector(".error")?.remove();
  form.ariaBusy = "true";
  try {
    const answer = await post(url, values);
    if (answer.html !== undefined) {
      document.getElementById("preview").replaceChildren(...parse(answer.html).body.childNodes);
      allowRunning(JSON.stringify(values) === JSON.stringify(valuesOf(form)));
    } else if (answer.go) {
      location.assign(new URL(answer.go, root));
    } else if (form.dataset.then === "reload") {
      location.reload();
    } else {
      const isRecorded = answer.running === false;
      const done = isRecorded ? "This is recorded. Continue the plan to carry it out." : form.dataset.done;
      const warnings = answer.warnings ?? [];
      toast([done, ...warnings].join(" Warning: "), warnings.length > 0);
      form.reset();
      form.closest("details")?.removeAttribute("open");
      form.dispatchEvent(new Event("sent", { bubbles: true }));
    }
  } catch (error) {
    if (form.isConnected && form.querySelector("label")) showError(form, error.message);
    else toast(error.message, true);
  } finally {
    form.ariaBusy = null;
  }
}

async function post(url, values) {
  const body = JSON.stringify(values);
  const request = `${url} ${body}`;
  if (!unanswered.has(request)) unanswered.set(request, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const headers = { "X-Compass": "1", "Content-Type": "application/json", "Idempotency-Key": unanswered.get(request) };
  let response, answer;
  try {
    response = await fetch(url, { method: "POST", headers, body, signal: AbortSignal.timeout(120_000) });
    answer = await response.json();
  } catch {
    const what = response ? `The answer had the status ${response.status}` : "The server did not answer";
    throw new Error(`${what}, so this may not have happened. It is safe to try again.`);
  }
  if (response.status !== 503) unanswered.delete(request);
  if (response.status === 401) throw new Error("You are signed out. Sign in in another tab, and try again.");
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

function allowRunning(allowed) {
  document.getElementById("submit-plan")?.toggleAttribute("disabled", !allowed);
}

function showError(form, text) {
  form.querySelector(".error")?.remove();
  const line = Object.assign(document.createElement("p"), { className: "error", role: "alert", textContent: text });
  form.append(line);
  line.scrollIntoView({ block: "nearest" });
}

function toast(text, isError = false) {
  const element = document.getElementById("toast");
  element.textContent = text;
  element.classList.toggle("error", isError);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), isError ? 15_000 : 6000);
}
