// The list of runs, which keeps itself up to date.

import { get } from "./api.js";
import { clearLost, complain, debounced, facts, h, linkTo, redraw, statusMark } from "./dom.js";

const REFRESH_MS = 3000;
const PATIENCE_MS = 20_000; // A tunnel that has dropped may leave a request open for ever.
export const WAITS = {
  approval: "needs approval",
  question: "needs an answer",
  input: "your turn",
};
const [search, list, note, drawer] = ["#search", "#runs", "#runs-note", "#drawer"].map((id) =>
  document.querySelector(id),
);
let asked = 0;
let heading = "";
let waiting = 0;
let answered = 0; // the latest request that was answered

/** The title begins with the count of the runs that need an approval or an answer. */
export function setTitle(text = heading) {
  heading = text;
  document.title = `${waiting ? `(${waiting}) ` : ""}${heading} · Workshop`;
}

export const titleOf = (run) => run.name || run.title || run.agent;

/** Each refresh sends a "runs" event to the window, for the open run to compare itself with. */
export async function refreshRuns() {
  const turn = ++asked;
  for (const link of document.querySelectorAll(".places a"))
    link.setAttribute("aria-current", link.hash === location.hash);
  try {
    const path = `runs?words=${encodeURIComponent(search.value)}`;
    const listed = await get(path, AbortSignal.timeout(PATIENCE_MS));
    const { runs, conversations, has_more } = listed;
    document.body.classList.remove("offline");
    clearLost();
    if (turn < answered) return;
    answered = turn;
    const byId = new Map(runs.map((run) => [run.id, run]));
    const rows = conversations.map((ids) => row(ids.map((id) => byId.get(id))));
    redraw(list, rows);
    waiting = listed.asking;
    document.querySelector("#asking").textContent = drawer.dataset.count = waiting || "";
    setTitle();
    const none = search.value ? "No run has all of those words." : "No runs yet.";
    const more = has_more ? "Older runs are not listed. Search to find them." : "";
    note.textContent = runs.length ? more : none;
    dispatchEvent(new CustomEvent("runs", { detail: listed }));
  } catch (error) {
    if (turn < answered) return;
    note.textContent = error.isLost ? "Not connected, so this list may be old." : error.message;
    if (!error.isLost || document.body.classList.contains("offline")) return;
    document.body.classList.add("offline");
    complain(error);
  }
}

export const addressOf = (run, seq) => linkTo(run.counts ? "batch" : "run", run.id, seq);

/** A conversation has one row: that of the branch on screen, or else of the one in use. */
function row(branches) {
  const current = branches.find((run) => location.hash.startsWith(addressOf(run)));
  const run = current ?? branches[0];
  const status = WAITS[run.waits_for] ?? run.status;
  const alone = run.batch && !run.counts ? "row" : run.parent && "fork";
  const kind = branches.length > 1 ? `${branches.length} branches` : alone;
  const link = h(
    "a",
    { href: addressOf(run, run.excerpt?.seq), "aria-current": Boolean(current) },
    h("b", { dir: "auto" }, titleOf(run)),
    run.excerpt?.text && h("span.excerpt", { dir: "auto" }, run.excerpt.text),
    facts(statusMark(status), run.agent, kind, h("time", age(run.updated))),
  );
  return h("li", { key: run.id }, link);
}

export function age(time) {
  const minutes = (Date.now() - Date.parse(time)) / 60000;
  if (minutes >= 1440) return `${Math.floor(minutes / 1440)}d`;
  if (minutes >= 60) return `${Math.floor(minutes / 60)}h`;
  return minutes >= 1 ? `${Math.floor(minutes)}m` : "now";
}

const setOpen = (isOpen) => drawer.setAttribute("aria-expanded", isOpen);
drawer.onclick = () => setOpen(drawer.getAttribute("aria-expanded") === "false");
document.querySelector("nav").onclick = ({ target }) => {
  if (target.closest("a")) setOpen(false);
};
search.value = sessionStorage.getItem("search") ?? "";
search.addEventListener("input", () => sessionStorage.setItem("search", search.value));
search.oninput = debounced(refreshRuns, 150);
search.onkeydown = async ({ key, isComposing }) => {
  if (key !== "Enter" || isComposing) return;
  await refreshRuns();
  list.querySelector("a")?.click();
};
addEventListener("keydown", (event) => {
  if (event.key !== "k" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (drawer.checkVisibility()) setOpen(true);
  search.focus();
  search.select();
});
setInterval(() => document.hidden || refreshRuns(), REFRESH_MS);
