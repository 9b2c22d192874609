// The list of runs, which keeps itself up to date.

import { get } from "./api.js";
import { clearLost, debounced, fill, h } from "./dom.js";
import { kept } from "./kept.js";

const REFRESH_MS = 3000;
const WAITS = { approval: "needs approval", question: "needs an answer", input: "your turn" };
const [search, list, note, drawer] = ["#search", "#runs", "#runs-note", "#drawer"].map((id) =>
  document.querySelector(id),
);
let asked = 0;
let drawn = "";
let heading = "";
let waiting = 0;

/** The title begins with the count of the runs that need an approval or an answer. */
export function setTitle(text = heading) {
  heading = text;
  document.title = `${waiting ? `(${waiting}) ` : ""}${heading} · Workshop`;
}

const isAsking = (run) => ["approval", "question"].includes(run.waits_for);

export const titleOf = (run) => run.name || run.title || run.agent;

/** Each refresh sends a "runs" event to the window, for the open run to compare itself with. */
export async function refreshRuns() {
  const turn = ++asked;
  try {
    const { runs, has_more } = await get(`runs?words=${encodeURIComponent(search.value)}`);
    if (turn !== asked) return;
    draw(runs);
    clearLost();
    if (!search.value) waiting = runs.filter(isAsking).length;
    setTitle();
    const none = search.value ? "No run has all of those words." : "No runs yet.";
    const more = has_more ? "Older runs are not listed. Search to find them." : "";
    note.textContent = runs.length ? more : none;
    dispatchEvent(new CustomEvent("runs", { detail: runs }));
  } catch (error) {
    note.textContent = error.message;
  }
}

function draw(runs) {
  const rows = runs.map(row);
  const look = rows.map((item) => item.outerHTML).join();
  if (look === drawn) return;
  drawn = look;
  const focused = list.contains(document.activeElement) && document.activeElement.hash;
  fill(list, rows);
  [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
}

function row(run) {
  const address = `#/run/${run.id}`;
  const href = run.excerpt?.seq ? `${address}/${run.excerpt.seq}` : address;
  const status = WAITS[run.waits_for] ?? run.status;
  const facts = [h("span.status", { "data-status": status }, status), h("span", run.agent)];
  return h(
    "li",
    h(
      "a",
      { href, "aria-current": location.hash.startsWith(address) },
      h("b", { dir: "auto" }, titleOf(run)),
      run.excerpt?.text && h("span.excerpt", { dir: "auto" }, run.excerpt.text),
      h("small", facts, run.parent && h("span", "fork"), h("time", age(run.updated))),
    ),
  );
}

function age(time) {
  const minutes = (Date.now() - Date.parse(time)) / 60000;
  const [unit, scale] =
    [
      ["d", 1440],
      ["h", 60],
      ["m", 1],
    ].find(([, it]) => minutes >= it) ?? [];
  return unit ? `${Math.floor(minutes / scale)}${unit}` : "now";
}

const setOpen = (isOpen) => drawer.setAttribute("aria-expanded", isOpen);
drawer.onclick = () => setOpen(drawer.getAttribute("aria-expanded") === "false");
document.querySelector("nav").onclick = ({ target }) => {
  if (target.closest("a")) setOpen(false);
};
kept("search", search).oninput = debounced(refreshRuns, 150);
addEventListener("keydown", (event) => {
  if (event.key !== "k" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (drawer.checkVisibility()) setOpen(true);
  search.focus();
  search.select();
});
setInterval(() => document.hidden || refreshRuns(), REFRESH_MS);
