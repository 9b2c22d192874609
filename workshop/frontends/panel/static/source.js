// The editor beside a run, from which the run goes on with what was saved.

import { button, h } from "./dom.js";
import { fileEditor } from "./editor.js";

/** `place` names a file and a line. Without one, it is the agent or the line that has failed. */
export async function tab(pane, signal, place) {
  const { editable, editors } = pane.view.run;
  const { kind, name, line } = place?.name ? place : (editable ?? editors[0]);
  const edit = (other) => pane.open("source", other);
  const editor = await fileEditor({
    kind,
    name,
    line,
    signal,
    isQuiet: place?.isQuiet,
    reopen: () => edit({ kind, name }),
    openModule: (module, at) => edit({ kind: "modules", name: module, line: at }),
    next: { label: "Save and reload", go: () => pane.view.reload() },
  });
  const others = editors.filter(
    (it) => it.kind === "agents" && (it.name !== name || kind !== it.kind),
  );
  const links = others.map((it) => button("button.plain", it.name, () => edit(it)));
  if (links.length) editor.firstChild.after(h("div.modules.agents", links));
  return editor;
}
