// Picking an agent, and the form that starts it.

import { get, post } from "./api.js";
import { action, button, complain, field, fill, h } from "./dom.js";
import { forgetAll, keep, kept, recall } from "./kept.js";
import { catalog, modelMenu } from "./models.js";

const ORIGINS = { builtin: "built in", user: "yours", project: "this project" };
const link = (view, agent) => `#/${view}/${encodeURIComponent(agent.name)}`;

export async function agentsView(_, signal) {
  const { agents, workspace } = await get("agents", signal);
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
    h("ul.tiles", agents.map(tile)),
  );
}

export async function startView(name, signal) {
  const agent = (await get("agents", signal)).agents.find((it) => it.name === name);
  if (!agent) throw new Error(`There is no agent named ${name}.`);
  if (agent.error) {
    location.replace(link("edit", agent));
    return h("div.sheet", h("h1", name));
  }

  const args = (agent.args ?? []).map((arg) => [arg, control(arg)]);
  const text = !agent.args && h("textarea", { rows: 3 });
  const input = agent.input && h("textarea", { rows: 6 });
  const model = modelMenu({
    unset: ({ selected }) =>
      (selected = agent.model ?? selected) ? `Default (${selected})` : "None",
  });
  const roles = agent.roles.map((role) => [
    role,
    modelMenu({
      unset: ({ roles }) =>
        roles[role.name] ? `Default (${roles[role.name]})` : "The run's model",
    }),
  ]);
  const faults = h("div.start-faults");
  const problems = h("p.fault");
  catalog().then((known) => (problems.textContent = known.problems.join("\n")));

  showFaults(agent, faults, signal).catch(complain);

  const draft = `start/${name}/`;
  for (const [about, it] of args) kept(`${draft}arg/${about.name}`, it);
  for (const [about, it] of roles) kept(`${draft}role/${about.name}`, it);
  for (const [part, it] of Object.entries({ text, input, model })) if (it) kept(draft + part, it);
  // The key is the same until the form changes, so that a retry is one run.
  const renewKey = () => keep(`${draft}key`, crypto.randomUUID());
  const key = recall(`${draft}key`) ?? crypto.randomUUID();
  keep(`${draft}key`, key);
  const start = action(async () => {
    const { id } = await post("runs", {
      key: recall(`${draft}key`) ?? key,
      agent: name,
      text: text ? text.value : "",
      args: valuesOf(args),
      input: input?.value,
      model: model.value || null,
      roles: valuesOf(roles),
    });
    forgetAll(draft);
    location.hash = `#/run/${id}`;
  });
  const form = h(
    "form",
    { onsubmit: start, oninput: renewKey },
    args.map(([arg, it]) =>
      field(arg.name, it, arg.description + (arg.optional ? " (optional)" : "")),
    ),
    text && field("Message", text, "Optional"),
    input && field(agent.input.path, input, agent.input.description),
    input && filePicker(input),
    field("Model", model),
    h(
      "div.roles",
      roles.map(([role, menu]) => field(role.name, menu, role.description)),
    ),
    problems,
    faults,
    h("button.primary", "Start"),
  );
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  form.elements[0].dataset.focus = "";
  return h(
    "div.sheet",
    h("header", h("h1", name), h("a.button", { href: link("edit", agent) }, "Edit")),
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
  return h("div.picker", button("button", "Choose a file", () => picker.click()));
}

function control(arg) {
  const value = String(arg.default ?? "");
  const shared = { value, required: !arg.optional && arg.default === null };
  if (value && arg.type !== "string") shared.required = true; // only text can be emptied
  if (arg.type === "string") return h("textarea", { ...shared, rows: 2 });
  if (arg.type === "boolean") {
    const choices = [
      ["—", ""],
      ["Yes", "true"],
      ["No", "false"],
    ];
    return h(
      "select",
      shared,
      choices.map((choice) => new Option(...choice)),
    );
  }
  return h("input", { type: "number", step: arg.type === "integer" ? "1" : "any", ...shared });
}

function valuesOf(controls) {
  const changed = controls.filter(([about, { value }]) => value !== String(about.default ?? ""));
  return Object.fromEntries(changed.map(([{ name }, { value }]) => [name, value]));
}
