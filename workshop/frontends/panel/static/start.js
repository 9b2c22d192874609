// Picking an agent, and the form that starts it.

import { get, post } from "./api.js";
import { action, button, complain, field, fill, h } from "./dom.js";
import { argControl, formKey, modelFields, valuesOf } from "./fields.js";
import { forgetAll, kept } from "./kept.js";

const ORIGINS = { builtin: "built in", user: "yours", project: "this project" };
const link = (view, agent) => `#/${view}/${encodeURIComponent(agent.name)}`;

export async function agentsView(_, signal) {
  const { agents, workspace, has_model } = await get("agents", signal);
  const tile = (agent) =>
    h(
      "li",
      h(
        "a.tile",
        { href: link(agent.error ? "edit" : "start", agent) },
        h("span", h("b", agent.name), h("small", ORIGINS[agent.origin])),
        agent.error ? h("p.fault", agent.error) : h("p", agent.description),
      ),
    );
  return h(
    "div.sheet",
    h("header", h("h1", "Start a run"), h("a.button", { href: "#/new" }, "New agent")),
    h("p.faint", "Agents work in ", h("code", workspace)),
    !has_model && firstRun(),
    h("ul.tiles", agents.map(tile)),
  );
}

const firstRun = () =>
  h(
    "div.welcome",
    h(
      "div",
      h("b", "Choose a model to start with"),
      h("p.faint", "Paste a provider's key, or use a server of your own."),
    ),
    h("a.button.primary", { href: "#/models" }, "Choose a model"),
  );

export async function startView(name, signal) {
  const agent = (await get("agents", signal)).agents.find((it) => it.name === name);
  if (!agent) throw new Error(`There is no agent named ${name}.`);
  if (agent.error) {
    location.replace(link("edit", agent));
    return h("div.sheet", h("h1", name));
  }

  const args = (agent.args ?? []).map((arg) => [arg, argControl(arg)]);
  const text = !agent.args && h("textarea", { rows: 3 });
  const input = agent.input && h("textarea", { rows: 6 });
  const faults = h("div.start-faults");
  showFaults(agent, faults, signal).catch(complain);

  const draft = `start/${name}/`;
  const models = modelFields(agent, draft);
  const key = formKey(draft);
  for (const [about, it] of args) kept(`${draft}arg/${about.name}`, it);
  for (const [part, it] of Object.entries({ text, input })) if (it) kept(draft + part, it);
  const start = action(async () => {
    const { id } = await post("runs", {
      key: key.value,
      agent: name,
      text: text ? text.value : "",
      args: valuesOf(args),
      input: input?.value,
      ...models.values(),
    });
    forgetAll(draft);
    location.hash = `#/run/${id}`;
  });
  const form = h(
    "form",
    { onsubmit: start, oninput: key.renew },
    args.map(([arg, it]) =>
      field(arg.name, it, arg.description + (arg.optional ? " (optional)" : "")),
    ),
    text && field("Message", text, "Optional"),
    input && field(agent.input.path, input, agent.input.description),
    input && filePicker(input),
    models.fields,
    faults,
    h("button.primary", "Start"),
  );
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  form.elements[0].dataset.focus = "";
  return h(
    "div.sheet",
    h(
      "header",
      h("h1", name),
      h(
        "div.controls",
        h("a.button", { href: link("table", agent) }, "Run on a table"),
        h("a.button", { href: link("edit", agent) }, "Edit"),
      ),
    ),
    h("p.faint", agent.description),
    form,
  );
}

// A file that loads may still have faults that only `check` finds.
async function showFaults(agent, place, signal) {
  const path = `agents/${encodeURIComponent(agent.name)}`;
  const { source, file: own } = await get(path, signal);
  const { faults } = await post(`${path}/check`, { source });
  const row = ({ file, line, message }) => {
    const href = link("edit", agent) + (file === own ? `/${line}` : "");
    return h("p.fault", h("a", { href }, `${file}:${line}`), ` ${message}`);
  };
  fill(place, faults.map(row));
}

function filePicker(box) {
  const picker = h("input", { type: "file" });
  picker.onchange = action(async () => {
    const [file] = picker.files;
    const bytes = await file.arrayBuffer();
    picker.value = "";
    try {
      box.value = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    } catch {
      throw new Error(`${file.name} is not UTF-8 text. Save it as that, or paste its text.`);
    }
    box.dispatchEvent(new Event("input", { bubbles: true }));
  });
  return h(
    "div.picker",
    button("button", "Choose a file", () => picker.click()),
  );
}
