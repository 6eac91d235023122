// Comments on the lines of a diff. They are kept in this tab, across the diff's pages and reloads,
// until they are sent as one revision. Each quotes its line, so it stays clear if the code moves.

const storeKey = `comments ${location.pathname.replace(/(\/steps\/[^/]+)\/changes$/, "$1")}`;
// The remark on the whole change is kept under this place.
const OVERALL = "";
const comments = new Map(JSON.parse(sessionStorage.getItem(storeKey) ?? "[]"));
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const buttons = () => [...document.querySelectorAll(".diff tr[data-line] button")];

export function handleReview() {
  restore();
  document.addEventListener("diffloaded", restore);
  document.addEventListener("click", (event) => {
    const row = event.target.closest(".diff tr[data-line] button")?.closest("tr");
    if (row) editorBelow(row).focus();
  });
  document.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const all = step ? buttons() : [];
    if (!all.includes(event.target)) return;
    event.preventDefault();
    all[all.indexOf(event.target) + step]?.focus();
  });
  document.addEventListener("input", (event) => event.target.id === "overall" && keep(OVERALL, event.target.value));
  // This runs before the form is sent.
  addEventListener("submit", (event) => {
    const leavesThem = event.target.closest(".actions") && /\/(approve|revise)$/.test(event.target.getAttribute("action"));
    if (comments.size && leavesThem && !confirm("You have comments on the diff that are not sent. Go on without them?")) {
      event.preventDefault();
      event.stopPropagation();
    }
  }, { capture: true });
  document.addEventListener("sent", (event) => {
    if (event.target.getAttribute("id") !== "review") return;
    comments.clear();
    document.querySelectorAll("tr.remark").forEach((row) => row.remove());
    save();
  });
}

function placeOf(row) {
  const removed = row.classList.contains("removed") ? " (removed)" : "";
  const code = row.lastElementChild.textContent.slice(0, 200);
  return `${row.closest(".diff").dataset.path}:${row.dataset.line}${removed}\n> ${code}`;
}

function restore() {
  for (const file of document.querySelectorAll(".diff")) file.querySelector("button")?.setAttribute("tabindex", 0);
  const rows = buttons().map((button) => button.closest("tr"));
  for (const row of comments.size ? rows : []) if (comments.has(placeOf(row))) editorBelow(row);
  // Nothing is sent unseen, so the comments on other pages, or on lines that are gone, are listed.
  const here = new Set(comments.size ? rows.map(placeOf) : []);
  const elsewhere = [...comments.keys()].filter((place) => place !== OVERALL && !here.has(place));
  const form = document.getElementById("review");
  if (form) form.elements.overall.value = comments.get(OVERALL) ?? "";
  if (form && elsewhere.length) {
    const section = make("section", { className: "card diff" });
    const table = make("table");
    section.append(make("h3", { textContent: "Your comments on lines that are not on this page" }), table);
    for (const place of elsewhere) table.append(editor(place, make("pre", { textContent: place })));
    form.before(section);
  }
  save();
}

function editorBelow(row) {
  if (!row.nextElementSibling?.classList.contains("remark")) row.after(editor(placeOf(row)));
  return row.nextElementSibling.querySelector("textarea");
}

function editor(place, ...above) {
  const row = make("tr", { className: "remark" });
  const text = make("textarea", { rows: 2, value: comments.get(place) ?? "", ariaLabel: `Comment on ${place}` });
  const remove = make("button", { className: "plain", textContent: "Remove" });
  const close = () => {
    row.previousElementSibling?.querySelector("button")?.focus();
    row.remove();
    keep(place, "");
  };
  text.setAttribute("form", "review");
  text.addEventListener("input", () => keep(place, text.value));
  text.addEventListener("keydown", (event) => event.key === "Escape" && !text.value && close());
  remove.addEventListener("click", close);
  row.appendChild(make("td", { colSpan: 3 })).append(...above, text, remove);
  return row;
}

function keep(place, text) {
  if (text.trim()) comments.set(place, text);
  else comments.delete(place);
  save();
}

function save() {
  const form = document.getElementById("review");
  if (!form) return;
  sessionStorage.setItem(storeKey, JSON.stringify([...comments]));
  const parts = [...comments].map(([place, text]) => `${place}\n${text}`.trim());
  form.elements.text.value = ["Address these review comments.", ...parts].join("\n\n");
  const send = form.querySelector("button");
  send.disabled = !comments.size;
  send.textContent = comments.size === 1 ? "Send 1 comment" : `Send ${comments.size || ""} comments`;
}
