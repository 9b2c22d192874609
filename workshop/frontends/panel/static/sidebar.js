// The list of runs, which keeps itself up to date.

import { get } from "./api.js";
import { debounced, fill, h } from "./dom.js";

const REFRESH_MS = 3000;
const WAITS = { approval: "needs approval", question: "needs an answer", input: "your turn" };
const [search, list, note, drawer] = ["#search", "#runs", "#runs-note", "#drawer"].map((id) =>
  document.querySelector(id),
);
let asked = 0;
let drawn = "";

export const titleOf = (run) => run.name || run.title || run.agent;

/** Each refresh sends a "runs" event to the window, for the open run to compare itself with. */
export async function refreshRuns() {
  const turn = ++asked;
  try {
    const { runs, has_more } = await get(`runs?words=${encodeURIComponent(search.value)}`);
    if (turn !== asked) return;
    draw(runs);
    const none = search.value ? "No run has all of those words." : "No runs yet.";
    const more = has_more ? `These are the latest ${runs.length}. Search to find others.` : "";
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
  const href = `#/run/${run.id}`;
  const status = WAITS[run.waits_for] ?? run.status;
  const facts = [h("span.status", { "data-status": status }, status), h("span", run.agent)];
  return h(
    "li",
    h(
      "a",
      { href, "aria-current": href === location.hash },
      h("b", { dir: "auto" }, titleOf(run)),
      h("small", facts, h("time", age(run.updated))),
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
search.oninput = debounced(refreshRuns, 150);
setInterval(() => document.hidden || refreshRuns(), REFRESH_MS);
