// Picking an agent, and the forms that start it: once, on a table, or on its recorded work.

import { get, post } from "./api.js";
import { uploadsOf } from "./composer.js";
import { action, complain, field, fileButton, fill, h, linkTo, sheet } from "./dom.js";
import {
  argControl,
  budgetField,
  draftForm,
  menuOf,
  modelFields,
  modelMenu,
  scoringFields,
} from "./fields.js";
import { age, titleOf } from "./sidebar.js";
import { keepFiles, recallFiles } from "./storage.js";

const ORIGINS = { builtin: "built in", user: "yours", project: "this project" };

export async function agentsView(_, signal) {
  const { agents, workspace, has_model } = await get("agents", signal);
  const tile = ({ name, origin, description, error }) =>
    h(
      "a.tile",
      { href: linkTo(error ? "edit" : "start", name) },
      h("span", h("b", name), h("small", ORIGINS[origin])),
      error ? h("p.fault", error) : h("p", description),
    );
  const tiles = agents.map((agent) => h("li", tile(agent)));
  return sheet(
    "Start a run",
    { "New agent": "#/new" },
    h("p.faint", "Agents work in ", h("code", workspace)),
    !has_model && firstRun(),
    h("ul.tiles", tiles),
  );
}

function firstRun() {
  const advice = h("p.faint", "Paste a provider's key, or use a server of your own.");
  return h(
    "div.welcome",
    h("div", h("b", "Choose a model to start with"), advice),
    h("a.button.primary", { href: "#/models" }, "Choose a model"),
  );
}

function agentNamed(name, agents) {
  const agent = agents.find((listed) => listed.name === name);
  if (!agent) throw new Error(`There is no agent named ${name}.`);
  if (agent.error) location.replace(linkTo("edit", name));
  return { roles: [], ...agent };
}

export async function startView(name, signal) {
  const agent = agentNamed(name, (await get("agents", signal)).agents);
  const input = agent.input && h("textarea", { name: "input", rows: 6 });
  const faults = h("div.start-faults");
  showFaults(name, faults, signal).catch(complain);

  async function start(values, key) {
    const { id } = await post("runs", { ...values, key, agent: name, input: input?.value });
    form.forget();
    location.hash = linkTo("run", id);
  }

  async function readInput([file]) {
    try {
      input.value = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    } catch {
      throw new Error(`${file.name} is not UTF-8 text. Save it as that, or paste its text.`);
    }
    form.save({ input: input.value });
  }

  const argField = (arg) =>
    field(arg.name, argControl(arg), arg.description + (arg.optional ? " (optional)" : ""));
  const form = draftForm(
    `start/${name}`,
    start,
    agent.args?.map(argField) ??
      field("Message", h("textarea", { name: "text", rows: 3 }), "Optional"),
    input && field(agent.input.path, input, agent.input.description),
    input && h("div.picker", fileButton("button", "Choose a file", readInput)),
    modelFields(agent),
    faults,
    h("button.primary", "Start"),
  );
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  form.elements[0].dataset.focus = "";
  const links = { "Run on a table": linkTo("table", name), Edit: linkTo("edit", name) };
  return sheet(name, links, h("p.faint", agent.description), form);
}

// A file that loads may still have faults that only `check` finds.
async function showFaults(name, place, signal) {
  const path = `agents/${encodeURIComponent(name)}`;
  const { source, file: own } = await get(path, signal);
  const { faults } = await post(`${path}/check`, { source });
  const row = ({ file, line, message }) => {
    const href = linkTo("edit", name, file === own && line);
    return h("p.fault", h("a", { href }, `${file}:${line}`), ` ${message}`);
  };
  fill(place, faults.map(row));
}

/** The form that runs an agent on each row of an uploaded table. */
export async function batchStartView(name, signal) {
  const { agents, upload_bytes } = await get("agents", signal);
  const agent = agentNamed(name, agents);
  const tableKey = `table/${name}`;
  const hint = "Drop an Excel, CSV or JSON Lines file here, or one with a message on each line.";
  const preview = h("div.table-preview", h("p.faint", hint));
  const drop = h("div.drop", preview, fileButton("button", "Choose a table", takeNew));
  const encoding = h("input", { name: "encoding", placeholder: "Automatic" });
  const encodingField = field("Encoding", encoding, "Such as cp1252, cp1251, gbk or cp932");
  const columnFields = h("div.fields");
  let table = null;
  let chosen = null; // the latest file, even if it could not be read

  async function take(file) {
    chosen = file;
    if (file.size > upload_bytes)
      throw new Error(
        `${file.name} is too large to upload. Split it, or raise text_bytes under [limits].`,
      );
    const [upload] = await uploadsOf([file]);
    encodingField.hidden = false;
    const { sheet, encoding } = form.saved();
    const reading = { sheet: sheet || null, encoding: encoding?.trim() || null };
    const about = await post("tables", { agent: name, table: upload, ...reading });
    encodingField.hidden = about.sheets.length > 0 || !(about.warnings.length || encoding);
    table = upload;
    await keepFiles(tableKey, [file]);
    fill(preview, tablePreview(file.name, about));
    fill(columnFields, fieldsOfTable(about, agent, agents));
    form.restore();
  }

  function takeNew([file]) {
    form.save({ sheet: "", encoding: (encoding.value = "") });
    return take(file);
  }

  async function start({ jobs, ...values }, key) {
    if (!table) throw new Error("Choose a table first.");
    const batch = { ...values, key, agent: name, table, jobs: Number(jobs) || null };
    const { id } = await post("batches", batch);
    form.forget();
    await keepFiles(tableKey, []);
    location.hash = linkTo("batch", id);
  }

  const jobs = h("input", { name: "jobs", type: "number", min: 1, placeholder: "8" });
  const form = draftForm(
    `batch/${name}`,
    start,
    drop,
    encodingField,
    columnFields,
    modelFields(agent),
    h(
      "div.roles",
      field("Rows at once", jobs, "Up to 256"),
      budgetField("For the whole batch: tokens, or dollars such as $2"),
    ),
    h("button.primary", "Start the batch"),
  );
  const readAgain = action(() => take(chosen));
  form.onchange = ({ target }) => void (["sheet", "encoding"].includes(target.name) && readAgain());
  drop.ondragover = (event) => event.preventDefault();
  drop.ondrop = action(({ dataTransfer: { files } }) => files.length && takeNew(files));
  encodingField.hidden = true;
  for (const file of await recallFiles(tableKey)) await take(file).catch(complain);
  const lead = "Each row is a run of its own. A column fills the arg of the same name.";
  const links = { "Run once": linkTo("start", name) };
  return sheet(`${name} on a table`, links, h("p.faint", lead), form);
}

function tablePreview(name, { size, columns, sample, warnings }) {
  const cell = (tag) => (text) => h(tag, { dir: "auto" }, text);
  const rows = sample.map((row) => h("tr", row.map(cell("td"))));
  return [
    h("p", h("b", name), h("small", size)),
    warnings.map((warning) => h("p.faint", warning)),
    h("div", h("table", h("tr", columns.map(cell("th"))), rows)),
  ];
}

/** The fields that depend on what a table holds. */
function fieldsOfTable({ columns, filled, sheets }, agent, agents) {
  const titles = sheets.map((title) => new Option(title, title));
  const tabs = h("select", { name: "sheet" }, titles);
  const text = menuOf("text", "Automatic: “text”, or the only column", columns);
  const argField = (arg) => {
    const control = Object.assign(argControl(arg), { required: false });
    return field(arg.name, control, "For each row that has no such cell");
  };
  return [
    sheets.length > 1 && field("Sheet", tabs, "The workbook's sheet that has the rows"),
    field("Message", text, "The column that each row sends to the agent"),
    agent.args?.filter(({ name }) => !filled.includes(name)).map(argField),
    scoringFields(menuOf("expected", "None", columns), agents, "None"),
  ];
}

export const compareRunView = (run, signal) => compareView({ run }, signal);
export const compareAgentView = (agent, signal) => compareView({ agent }, signal);

async function compareView(subject, signal) {
  const [{ agent, baselines }, { agents }] = await Promise.all([
    get(`baselines?${new URLSearchParams(subject)}`, signal),
    get("agents", signal),
  ]);
  const table = h("a.button.primary", { href: linkTo("table", agent) }, "Run on a table");
  return sheet(
    `Compare ${agent}`,
    agents.some(({ name }) => name === agent) ? { Edit: linkTo("edit", agent) } : {},
    h("p.faint", "Runs today's file over recorded inputs, with no side effects."),
    baselines.length
      ? compareForm(agent, baselines, agents)
      : h("div.empty", h("p", `${agent} has no finished work to compare with.`), table),
  );
}

// The choices stay after a start, so that the next edit is tried in the same way.
function compareForm(agent, baselines, agents) {
  const option = (run) =>
    new Option([titleOf(run), run.standing, age(run.updated)].join(" · "), run.id);
  const baseline = h("select", baselines.map(option));
  const expected = h("input", { name: "expected" });

  async function start(values) {
    const chosen = { baseline: baseline.value, expected: values.expected?.trim() || null };
    const { id } = await post("comparisons", { ...values, ...chosen });
    location.hash = linkTo("batch", id);
  }

  const form = draftForm(
    `compare/${agent}`,
    start,
    field("Baseline", baseline, "A batch or a run, which stays as it is"),
    field("Model", modelMenu({ name: "model", unset: () => "As recorded" })),
    scoringFields(expected, agents, "As recorded"),
    budgetField("Tokens, or dollars such as $2. Unchanged rounds cost nothing"),
    h("button.primary", "Compare"),
  );
  form.onchange = () => {
    const chosen = baselines[baseline.selectedIndex];
    expected.closest("label").hidden = !chosen.counts; // Only a batch has columns.
    expected.placeholder = (!form.values().judge && chosen.expected) || "None";
  };
  form.onchange();
  return form;
}
