// How a run has ended, and the ways on from there.

import { notice } from "./cards.js";
import { button, h, rendered } from "./dom.js";

/** `resume(choices)` sets the run going again. */
export function ending({ ending, editable }, resume) {
  const { status, error, html, file, remedy, waits = [] } = ending;
  const isMendable = remedy?.reload || ending.code === "script";
  const renewal = remedy?.budget && { renews_budget: true };
  const budget = Number.isInteger(remedy?.budget) ? `${remedy.budget} tokens` : remedy?.budget;
  const ways = [
    isMendable && editable && editLink(editable),
    isMendable &&
      button("button", "Resume with today's file", () => resume({ reload: true, ...renewal })),
    renewal && button("button", `Raise the budget to ${budget} and resume`, () => resume(renewal)),
  ].filter(Boolean);
  return h(
    "div.ending",
    html && h("article.result", h("header", h("b", "Result")), rendered(html)),
    file && h("article.result", h("header", h("b", file.name)), rendered(file.html)),
    error && notice(error, "fault"),
    ways.length && h("div.controls.ways", ways),
    // A page may not name a folder on the server.
    remedy?.needs_folder && h("p.reason", "In a terminal: ", h("code", ending.resume)),
    notice(standing(status, waits)),
  );
}

function editLink({ name, line }) {
  const href = `#/edit/${encodeURIComponent(name)}${line ? `/${line}` : ""}`;
  return h("a.button", { href }, line ? `Edit line ${line}` : "Edit the agent");
}

function standing(status, waits) {
  if (status === "interrupted") return "Interrupted: the run's process is gone";
  if (status !== "waiting") return `Run ${status}`;
  const ends = waits.map(({ until }) => until).filter(Boolean);
  if (!ends.length) return "Waiting for you, for as long as it takes";
  const time = new Date(1000 * Math.min(...ends)).toLocaleString();
  return ends.length < waits.length ? `Waiting for you until ${time}` : `Asleep until ${time}`;
}
