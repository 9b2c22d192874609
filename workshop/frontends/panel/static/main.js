// Shows the view that the address names after its #.

import { fill, h } from "./dom.js";
import { editorView, moduleView, newAgentView } from "./editor.js";
import { runView } from "./run.js";
import { refreshRuns } from "./sidebar.js";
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
  const [, view = "", subject = ""] = location.hash.split("/");
  let content;
  refreshRuns();
  try {
    content = await (VIEWS[view] ?? agentsView)(decodeURIComponent(subject), signal, show);
  } catch (error) {
    content = h("div.sheet", h("h1", "This can't be shown"), h("p.fault", error.message));
  }
  if (signal.aborted) return;
  fill(main, content);
  document.title = `${main.querySelector("h1").textContent} · Workshop`;
  (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
}

document.querySelector("#skip").onclick = () => main.focus();
addEventListener("hashchange", show);
show();
