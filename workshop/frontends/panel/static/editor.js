// Making an agent and editing it or its modules, with the faults marked by line.

import { get, post } from "./api.js";
import { action, button, debounced, field, fill, h } from "./dom.js";

const unsaved = new Map(); // edits by route, kept while other views are open

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

export async function newAgentView(_, signal) {
  const { agents } = await get("agents", signal);
  const name = h("input", { required: true, placeholder: "my-helper", "data-focus": "" });
  const original = h(
    "select",
    new Option("The starter: a chat with one tool", ""),
    agents.filter((agent) => !agent.error).map((agent) => new Option(agent.name, agent.name)),
  );
  const create = action(async () => {
    const made = await post("agents", { name: name.value, original: original.value || null });
    location.hash = `#/edit/${encodeURIComponent(made.name)}`;
  });
  return h(
    "div.sheet",
    h("header", h("h1", "New agent")),
    h("p.faint", "An agent is one Markdown file in this project's agents folder."),
    h(
      "form",
      { onsubmit: create },
      field("Name", name),
      field("Begin with", original),
      h("button.primary", "Create"),
    ),
  );
}

export const editorView = (name, signal) => fileView("agents", name, signal);
export const moduleView = (name, signal) => fileView("modules", name, signal);

const moduleLink = (name, text) => h("a", { href: `#/module/${encodeURIComponent(name)}` }, text);

async function fileView(kind, name, signal) {
  const path = `${kind}/${encodeURIComponent(name)}`;
  let file = await get(path, signal);
  const edit = unsaved.get(path);
  file = edit?.file ?? file;
  const box = h("textarea", {
    value: edit?.source ?? file.source,
    wrap: "off",
    spellcheck: false,
    autocapitalize: "off",
    "aria-label": "Source",
    "data-focus": "",
  });
  const gutter = h("div.gutter", { "aria-hidden": "true" });
  const report = h("div.faults", { role: "status" });
  const required = h("div.modules");
  const facts = h("small.facts");
  box.setSelectionRange(0, 0);

  function drawState(news) {
    const isDirty = box.value !== file.source;
    if (isDirty) unsaved.set(path, { file, source: box.value });
    else unsaved.delete(path);
    const place =
      file.origin === "builtin" ? "Built in: saving writes a copy into this project" : file.file;
    fill(facts, h("span", place), h("b", isDirty ? "Not saved" : news));
    const lines = box.value.split("\n").length;
    for (let count = gutter.childElementCount; count !== lines; count += count < lines ? 1 : -1) {
      if (count < lines) gutter.append(h("div", `${count + 1}`));
      else gutter.lastChild.remove();
    }
  }

  async function check() {
    const source = box.value;
    const { faults, modules = [] } = await post(`${path}/check`, { source }).catch(({ message }) => ({
      faults: [{ line: 1, message }],
    }));
    if (source !== box.value) return;
    for (const marked of gutter.querySelectorAll(".faulty")) marked.classList.remove("faulty");
    const rows = faults.map(({ file, line, message }) => {
      const module = modules.find((it) => it.file === file);
      if (module) return moduleLink(module.name, [h("b", `${file}:${line}`), message]);
      gutter.children[line - 1]?.classList.add("faulty");
      return button("button.plain", [h("b", `Line ${line}`), message], () => goTo(line));
    });
    fill(required, modules.map(({ name }) => moduleLink(name, name)));
    fill(report, rows.length ? rows : h("span.sound", "No faults"));
  }

  function goTo(line) {
    const lines = box.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
    box.focus();
    box.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    box.scrollTop = (line - 4) * gutter.firstChild.getBoundingClientRect().height;
  }

  async function write() {
    file = await post(path, { source: box.value, version: file.version });
    drawState("Saved");
  }

  const save = button("button.primary", "Save", write);
  const checkSoon = debounced(check, 300);
  box.oninput = () => (drawState(), checkSoon());
  box.onscroll = () => (gutter.scrollTop = box.scrollTop);
  box.onkeydown = (event) => {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    save.click();
  };
  drawState();
  check();
  const href = `#/start/${encodeURIComponent(name)}`;
  const onclick = action(async () => {
    if (box.value !== file.source) await write(); // what runs is what is on the screen
    location.hash = href;
  });
  const start = kind === "agents" ? h("a.button", { href, onclick }, "Run") : [];
  return h(
    "div.editor",
    h("header.bar", h("div", h("h1", name), facts), h("div.controls", start, save)),
    required,
    h("div.source", gutter, box),
    report,
  );
}
