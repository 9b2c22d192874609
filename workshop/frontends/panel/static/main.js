// Shows the view that the address names after its #.

import { button, fill, h } from "./dom.js";
import { editorView, moduleView, newAgentView } from "./editor.js";
import { runView } from "./run.js";
import { refreshRuns, setTitle } from "./sidebar.js";
import { agentsView, startView } from "./start.js";

const VIEWS = {
  "": agentsView,
  start: startView,
  run: runView,
  edit: editorView,
  module: moduleView,
  new: newAgentView,
};
const main = document.querySelector("main");
let leaving = new AbortController();

async function show() {
  leaving.abort();
  fill(document.querySelector("#alerts"));
  const { signal } = (leaving = new AbortController());
  const [, view = "", subject = "", place] = location.hash.split("/");
  let content;
  refreshRuns();
  try {
    const open = VIEWS[view] ?? agentsView;
    content = await open(decodeURIComponent(subject), signal, show, Number(place));
  } catch (error) {
    const ways = [button("button", "Try again", show), h("a.button", { href: "#/" }, "All agents")];
    const why = h("p.fault", error.message);
    content = h("div.sheet", h("h1", "This can't be shown"), why, h("div.controls.ways", ways));
  }
  if (signal.aborted) return;
  fill(main, content);
  setTitle(main.querySelector("h1").textContent);
  (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
  content.onshown?.();
}

document.querySelector("#skip").onclick = () => main.focus();
addEventListener("hashchange", show);
show();
