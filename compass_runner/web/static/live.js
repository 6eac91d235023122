// Follows this page's URL as a stream, and changes only what differs, so that focus, typed text,
// open folds and the scroll position all stay.

// The server sends something at least every 15 seconds.
const SILENCE = 40_000;
const live = document.getElementById("live");
const lost = document.getElementById("lost");
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const once = document.getElementById("once");
const diffVersionOf = (root) => root.querySelector("[data-diff-version]")?.dataset.diffVersion;
let shownDiffVersion = diffVersionOf(live);

export async function follow() {
  let stream;
  // A browser has only six connections to a server, so a hidden tab gives its own up.
  document.addEventListener("visibilitychange", () => document.hidden && stream?.abort());
  for (let failures = 0; ; failures++) {
    while (document.hidden) {
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
      failures = 0;
    }
    stream = new AbortController();
    try {
      for await (const html of events(stream)) {
        await update(html, stream.signal);
        lost.hidden = true;
        failures = 0;
      }
    } catch (error) {
      console.debug(error);
    }
    stream.abort();
    if (document.hidden) continue;
    // One broken stream that opens again at once is not worth a warning.
    if (failures) lost.hidden = false;
    await sleep(Math.min(200 * 2 ** failures, 3000));
  }
}

// EventSource would hide the status, and so could not tell a lost server from a revoked token.
async function* events(stream) {
  let silence = setTimeout(() => stream.abort(), SILENCE);
  const headers = { Accept: "text/event-stream" };
  const response = await fetch(location.href, { headers, signal: stream.signal });
  if ([401, 404].includes(response.status)) location.reload();
  if (!response.ok) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    clearTimeout(silence);
    silence = setTimeout(() => stream.abort(), SILENCE);
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    const newest = lines.findLast((line) => line.startsWith("data: "));
    if (newest) yield JSON.parse(newest.slice(6));
  }
}

// Loads the whole page again, shows its diff, and returns the live part that belongs with that.
async function loadDiff(signal) {
  const response = await fetch(location.href, { signal });
  if (!response.ok) throw new Error(`the page has the status ${response.status}`);
  const page = parse(await response.text());
  once.replaceChildren(...page.getElementById("once").childNodes);
  shownDiffVersion = diffVersionOf(page);
  document.dispatchEvent(new Event("diffloaded"));
  return page.getElementById("live");
}

// A diff cannot be made while its runner is away.
export async function retryDiff() {
  for (let failures = 0; ; await sleep(Math.min(2000 * 1.5 ** failures, 30_000))) {
    if (!once.querySelector("[data-load-again]")) failures = 0;
    else if (!document.hidden && failures++) await loadDiff().catch(console.debug);
  }
}

async function update(html, signal) {
  let fresh = parse(html).body;
  // The diff changes first, so that Approve is for the one that is shown. The server checks that.
  if (once.children.length && diffVersionOf(fresh) !== shownDiffVersion) fresh = await loadDiff(signal);
  const atEnd = scrollY > 0 && innerHeight + scrollY >= document.body.scrollHeight - 40;
  showTimes(fresh);
  mergeChildren(live, fresh);
  if (atEnd && live.querySelector(".conversation")) scrollTo(0, document.body.scrollHeight);
}

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

const idOf = (node) => node.getAttribute?.("id") ?? null;

function mergeChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map(idOf));
  for (const child of [...old.children]) if (idOf(child) && !wanted.has(idOf(child))) removeAndAdvance(child);
  const byId = new Map([...old.children].map((child) => [idOf(child), child]));
  let next = old.firstChild;
  for (const node of [...fresh.childNodes]) {
    const match = idOf(node) ? byId.get(idOf(node)) : next && !idOf(next) && next;
    if (match && match.nodeName === node.nodeName) {
      // Moving an element would take the focus from it, so what is in its way goes instead.
      while (next && next !== match && !idOf(next)) next = removeAndAdvance(next);
      while (next && next !== match && !wanted.has(idOf(next))) next = next.nextSibling;
      if (match === next) next = next.nextSibling;
      else old.insertBefore(match, next);
      merge(match, node);
    } else {
      old.insertBefore(node, next);
    }
  }
  while (next) next = removeAndAdvance(next);
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  // A form that someone is typing in stays, though its moment has passed. The server then says so.
  const isInUse = node.matches?.(".asking[open], .question") && node.querySelector("textarea, [name=reason]")?.value;
  if (!isInUse) node.remove();
  return next;
}

function merge(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (old.nodeName !== "FORM" && !old.isEqualNode(fresh)) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      if (name === "open") continue;
      if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
      else old.removeAttribute(name);
    }
    mergeChildren(old, fresh);
  }
}

// Shows each time in the reader's zone, and counts the time of what is still running.
export function showTimes(root = document) {
  const today = new Date().toDateString();
  for (const element of root.querySelectorAll("time:not([title])")) {
    const time = new Date(element.dateTime);
    element.title = time.toLocaleString();
    element.textContent =
      time.toDateString() === today
        ? time.toLocaleTimeString()
        : time.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
  for (const element of root.querySelectorAll("[data-since]")) {
    const seconds = Math.max(Math.floor(Date.now() / 1000 - element.dataset.since), 0);
    const [minutes, two] = [Math.floor(seconds / 60), (n) => String(n % 60).padStart(2, "0")];
    const long = minutes < 60 ? `${minutes}m${two(seconds)}s` : `${Math.floor(minutes / 60)}h${two(minutes)}m`;
    element.textContent = minutes ? long : `${seconds}s`;
  }
}
