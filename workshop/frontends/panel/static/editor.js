// Making and editing an agent or a module, with the faults marked by line.

import { get, post } from "./api.js";
import {
  action,
  button,
  clearAlerts,
  complain,
  debounced,
  field,
  fill,
  h,
  linkTo,
  numberedLines,
  rendered,
  sheet,
} from "./dom.js";
import { draftForm, menuOf } from "./fields.js";
import { keepDraft, recallDraft } from "./storage.js";

const CHANGED = "This file has changed since the run read it.";
const NOT_HERE = "This is the run's own copy. The file is gone, or belongs to another folder.";

const unsaved = new Set(); // The browser keeps these edits, but no run sees them.

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

const pathOf = ({ kind, name }) => `${kind}/${encodeURIComponent(name)}`;

const unsavedText = (file) => recallDraft(pathOf(file))?.source ?? null;

/** Saves the unsaved edits of these files, since a reload takes only what is on the disk. */
export async function saveEdits(files) {
  for (const file of files.filter((file) => unsavedText(file) !== null)) {
    const shown = document.querySelector(`.editor[data-path="${CSS.escape(pathOf(file))}"]`);
    if (await (shown ?? (await fileEditor(file))).save()) continue;
    throw new Error(`Your edit of ${file.file} is not saved. Open it, and save or discard it.`);
  }
}

export function editorView(name, signal, reopen, line) {
  const href = linkTo("start", name);
  const next = { label: "Run", href, go: () => void (location.hash = href) };
  return fileEditor({ kind: "agents", name, signal, reopen, line, next });
}

export const moduleView = (name, signal, reopen, line) =>
  fileEditor({ kind: "modules", name, signal, reopen, line });

/**
 * `next` is what follows a save with no faults. It has an `href` if it leads to another view.
 * Beside a run, `openModule(name, line)` stands in for the links that would leave it.
 */
async function fileEditor({ kind, name, signal, reopen, line, next, openModule, isQuiet }) {
  const path = pathOf({ kind, name });
  const edit = recallDraft(path);
  let file = edit?.file ?? (await get(path, signal));
  let saving = Promise.resolve();
  const box = h("textarea", {
    value: edit?.source ?? file.source,
    wrap: "off",
    spellcheck: false,
    autocapitalize: "off",
    "aria-label": "Source",
    ...(!openModule && { "data-focus": "" }),
  });
  const gutter = h("div.gutter", { "aria-hidden": "true" });
  const report = h("div.faults", { role: "status" });
  const required = h("div.modules");
  const facts = h("small.facts");
  const conflict = h("div.conflict", { role: "alert" });
  const remove = button("button", "Delete", deleteFile);
  const discard = button("button", "Discard", () => confirm("Discard your edits?") && revert());
  box.setSelectionRange(0, 0);

  function moduleLink(name, text, line) {
    const onclick = openModule ? action(() => openModule(name, line)) : null;
    return h("a", { href: linkTo("module", name, line), onclick }, text);
  }

  function drawState(news) {
    const isDirty = box.value !== file.source;
    discard.hidden = !isDirty;
    keepDraft(path, isDirty ? { file, source: box.value } : null);
    if (isDirty) unsaved.add(path);
    else unsaved.delete(path);
    remove.hidden = file.origin !== "project" || Boolean(openModule);
    const place =
      file.origin === "builtin" ? "Built in: saving writes a copy into this project" : file.file;
    fill(facts, h("span", place), h("b", isDirty ? "Not saved" : news));
    const lines = box.value.split("\n").length;
    for (let count = gutter.childElementCount; count !== lines; count += count < lines ? 1 : -1) {
      if (count < lines) gutter.append(h("div", `${count + 1}`));
      else gutter.lastChild.remove();
    }
  }

  /** Returns the faults. */
  async function check() {
    const source = box.value;
    const found = await post(`${path}/check`, { source }).catch((error) => {
      if (error.code === "no_such_agent") showConflict(error);
      else fill(report, h("span.fault", error.message));
    });
    if (!found || source !== box.value) return [];
    const { faults, warnings, modules } = found;
    for (const marked of gutter.querySelectorAll("[class]")) marked.removeAttribute("class");
    const row = ({ file, line, message }, mark) => {
      const module = modules.find((used) => used.file === file);
      if (module) return moduleLink(module.name, [h("b", `${file}:${line}`), message], line);
      gutter.children[line - 1]?.classList.add(mark);
      return button(`button.plain.${mark}`, [h("b", `Line ${line}`), message], () => goTo(line));
    };
    const rows = faults.map((fault) => row(fault, "faulty"));
    rows.push(...warnings.map((warning) => row(warning, "doubtful")));
    fill(
      required,
      modules.map(({ name }) => moduleLink(name, name)),
    );
    fill(report, rows.length ? rows : h("span.sound", "No faults"));
    return faults;
  }

  function goTo(line) {
    const lines = box.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
    box.focus();
    box.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    box.scrollTop = (line - 4) * gutter.firstChild.getBoundingClientRect().height;
  }

  /** Saves go one after another, since each needs the version that the last one made. */
  function save() {
    saving = saving.catch(() => {}).then(write);
    return saving;
  }

  /** Returns whether the file now has the text. */
  async function write() {
    if (file.origin === "builtin") {
      if (box.value === file.source) return true;
      if (!confirm(`Save a copy that hides the built-in ${name} in this project?`)) return false;
    }
    try {
      file = await post(path, { source: box.value, version: file.version });
    } catch (error) {
      if (error.status !== 409 && error.code !== "no_such_agent") throw error;
      showConflict(error);
      return false;
    }
    fill(conflict);
    drawState("Saved");
    box.dispatchEvent(new Event("saved", { bubbles: true }));
    return true;
  }

  function showConflict(error) {
    const isGone = error.status !== 409;
    fill(
      conflict,
      h("span", isGone ? `${file.file} has been moved or deleted.` : `${error.message}.`),
      !isGone && button("button", "Overwrite it", overwrite),
      kind === "agents" && button("button", "Save as…", saveAs),
      button("button", "Discard my edits", revert),
    );
  }

  async function overwrite() {
    file = await get(path);
    await save();
  }

  async function saveAs() {
    const other = prompt("A name for the new agent", name);
    if (!other || !(await createAgent({ name: other, source: box.value }))) return;
    dropEdits();
    if (other === name) await reopen();
  }

  function revert() {
    dropEdits();
    return reopen();
  }

  function dropEdits() {
    keepDraft(path, null);
    unsaved.delete(path);
  }

  async function deleteFile() {
    const then = file.shadows_builtin ? "The built-in comes back." : "This can't be undone.";
    if (!confirm(`Delete ${file.file}? ${then}`)) return;
    await post(`${path}/delete`, { version: file.version });
    dropEdits();
    if (file.shadows_builtin) await reopen();
    else location.hash = "#/";
  }

  const checkSoon = debounced(check, 300);
  box.oninput = () => (clearAlerts(), drawState(), checkSoon());
  box.onscroll = () => (gutter.scrollTop = box.scrollTop);
  const saveAnd = (go) => async () => {
    if (box.value !== file.source && !(await save())) return; // What runs is what is shown.
    const [fault] = await check();
    if (!fault) return go();
    if (fault.file === file.file) goTo(fault.line);
    throw new Error(`Fix this first. ${fault.file}:${fault.line}: ${fault.message}`);
  };
  const saveAndNext = action(saveAnd(() => next.go()));
  const comparing = linkTo("compare-agent", name);
  const compare = action(saveAnd(() => (location.hash = comparing)));
  box.onkeydown = (event) => {
    if (!(event.ctrlKey || event.metaKey)) return;
    if (event.key === "Enter" && next) return void saveAndNext(event);
    if (event.key !== "s") return;
    event.preventDefault();
    save().catch(complain);
  };
  drawState();
  const onclick = () => save().catch(complain);
  const buttons = openModule
    ? [h("button", { onclick }, "Save"), h("button.primary", { onclick: saveAndNext }, next.label)]
    : [
        kind === "agents" && h("a.button", { href: comparing, onclick: compare }, "Compare"),
        next && h("a.button", { href: next.href, onclick: saveAndNext }, next.label),
        h("button.primary", { onclick }, "Save"),
      ];
  const title = h(openModule ? "h2" : "h1", name);
  const onshown = () => (line && !isQuiet && goTo(line), check());
  return h(
    "div.editor",
    { onshown, save, "data-path": path },
    h(
      openModule ? "header" : "header.bar",
      h("div", title, facts),
      h("div.controls", remove, discard, buttons),
    ),
    conflict,
    required,
    h("div.source", gutter, box),
    report,
  );
}

/**
 * The pane's tab with a run's own copy of a file, and the editor from which to reload today's.
 *
 * `place` names a file, and a line of the run's copy or else `lineToday`. Without one, it is the
 * agent or the line that has failed. A file that has changed opens as the run has it, unless
 * `isEditing` or an unsaved edit says otherwise.
 */
export async function sourceTab(pane, signal, place = {}) {
  const { editable, sources } = pane.view.run;
  const wanted = place.file || place.name ? place : { ...(editable ?? sources[0]), ...place };
  const draft = unsavedText(wanted);
  const { file, line = 0 } = wanted;
  const compare = () => post(`${pane.view.path}/source`, { file, line, draft });
  const open = (changes) => pane.open("source", { ...wanted, isQuiet: false, ...changes });
  const copy = file ? await compare() : {}; // An edit may require a module that the run never had.
  const isEditing = wanted.name && (!copy.difference || (wanted.isEditing ?? draft !== null));
  const notice = h("div.changed");
  const element = await (isEditing ? editor() : ownCopy());
  const others = sources.filter((other) => other.file !== file && other.kind !== "modules");
  const links = others.map((other) =>
    button("button.plain", other.name ?? other.file, () => pane.open("source", other)),
  );
  element.firstChild.after(notice, h("div.modules.agents", links));

  function editor() {
    const openModule = (name, lineToday) => {
      const own = sources.find((other) => other.kind === "modules" && other.name === name);
      return pane.open("source", { ...own, kind: "modules", name, lineToday, isEditing: true });
    };
    return fileEditor({
      ...wanted,
      line: wanted.lineToday ?? copy.line_today,
      signal,
      reopen: () => open({ line: 0, isEditing: true }),
      openModule,
      next: { label: "Save and reload", go: () => pane.view.reload() },
    });
  }

  function ownCopy() {
    const edit = button("button.primary", "Edit today's file", () => open({ isEditing: true }));
    const title = h("div", h("h2", "The run's copy"), h("small.facts", file));
    const body = h(
      "div.listed.copy",
      { tabIndex: 0, role: "region", "aria-label": "The run's copy" },
      copy.difference && [h("h3", "From this copy to today's file"), rendered(copy.difference)],
      copy.difference && h("h3", "As the run has it"),
      numberedLines(copy.source.split("\n"), 1, line),
    );
    return h("div", h("header", title, h("div.controls", wanted.name && edit)), body);
  }

  function tell({ difference, line_today }) {
    if (!wanted.name) return fill(notice, h("span", NOT_HERE));
    const moved = isEditing && line_today !== line ? ` Line ${line} is now line ${line_today}.` : "";
    const back = button("button", "See the run's copy", () => open({ isEditing: false }));
    fill(notice, difference && [h("span", CHANGED + moved), isEditing && back]);
  }

  // A save makes a difference, and a reload gives the run a new copy.
  async function refresh() {
    const latest = file && (await compare());
    if (!latest || signal.aborted || latest.difference === copy.difference) return;
    if (!isEditing) return open({ isQuiet: true });
    tell(Object.assign(copy, latest, { line_today: line }));
  }

  tell(copy);
  element.addEventListener("saved", () => pane.refreshSoon());
  return Object.assign(element, { refresh });
}

/** Makes an agent in the project and opens it. Returns false if the user thinks better of it. */
async function createAgent(body) {
  const { agents } = await get("agents");
  const hidden = agents.find(({ name }) => name === body.name.trim().replace(/\.md$/i, ""));
  const whose = { builtin: "the built-in", user: "your own" }[hidden?.origin];
  if (whose && !confirm(`This will hide ${whose} ${hidden.name} in this project. Continue?`))
    return false;
  const { name } = await post("agents", body);
  location.hash = linkTo("edit", name);
  return true;
}

export async function newAgentView(_, signal) {
  const { agents } = await get("agents", signal);
  const name = { name: "name", required: true, placeholder: "my-helper", "data-focus": "" };
  const originals = agents.filter(({ error }) => !error).map((agent) => agent.name);
  const form = draftForm(
    "new",
    async (values) => (await createAgent(values)) && form.forget(),
    field("Name", h("input", name)),
    field("Begin with", menuOf("original", "The starter: a chat with one tool", originals)),
    h("button.primary", "Create"),
  );
  const lead = h("p.faint", "An agent is one Markdown file in this project's agents folder.");
  return sheet("New agent", {}, lead, form);
}
