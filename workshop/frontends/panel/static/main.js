// Shows the view that the address names after its #.

import { button, clearAlerts, fill, h, tellHeldNews } from "./dom.js";
import { runView } from "./run.js";
import { refreshRuns, setTitle } from "./sidebar.js";

// Only a run's view is loaded at once, so that a run opens quickly.
const from =
  (file, name) =>
  async (...given) =>
    (await import(`./${file}.js`))[name](...given);

const VIEWS = {
  "": from("start", "agentsView"),
  start: from("start", "startView"),
  run: runView,
  inbox: from("asking", "inboxView"),
  table: from("start", "batchStartView"),
  batch: from("batch", "batchView"),
  compare: from("start", "compareRunView"),
  "compare-agent": from("start", "compareAgentView"),
  edit: from("editor", "editorView"),
  module: from("editor", "moduleView"),
  new: from("editor", "newAgentView"),
  models: from("setup", "setupView"),
};
const main = document.querySelector("main");
let leaving = new AbortController();

async function show() {
  leaving.abort();
  clearAlerts();
  const { signal } = (leaving = new AbortController());
  const [, view = "", subject = "", place] = location.hash.split("/");
  const focusedBefore = document.activeElement;
  let content;
  refreshRuns();
  try {
    const open = VIEWS[view] ?? VIEWS[""];
    content = await open(decodeURIComponent(subject), signal, show, Number(place));
  } catch (error) {
    const ways = [button("button", "Try again", show), h("a.button", { href: "#/" }, "All agents")];
    const why = h("p.fault", error.message);
    content = h("div.sheet", h("h1", "This can't be shown"), why, h("div.controls.ways", ways));
  }
  if (signal.aborted) return;
  fill(main, content);
  setTitle(main.querySelector("h1").textContent);
  // Someone who began to type in the search box while the view was loading keeps the focus.
  const focused = document.activeElement;
  if (focused === focusedBefore || !focused.matches("input")) {
    main.focus({ preventScroll: true }); // It keeps the focus if the view's own control is hidden.
    main.querySelector("[data-focus]")?.focus({ preventScroll: true });
  }
  content.onshown?.();
  tellHeldNews();
}

document.querySelector("#skip").onclick = () => main.focus();
addEventListener("hashchange", show);
show();
