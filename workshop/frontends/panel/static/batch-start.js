// The form that runs an agent on each row of an uploaded table.

import { get, post } from "./api.js";
import { uploadsOf } from "./attachments.js";
import { action, button, complain, field, fill, h } from "./dom.js";
import { argControl, formKey, modelFields, valuesOf } from "./fields.js";
import { forgetAll, keep, keepFiles, kept, recall, recallFiles } from "./kept.js";

export async function batchStartView(name, signal) {
  const { agents, upload_bytes } = await get("agents", signal);
  const agent = agents.find((it) => it.name === name);
  if (!agent || agent.error) throw new Error(agent?.error ?? `There is no agent named ${name}.`);

  const draft = `batch/${name}/`;
  const key = formKey(draft);
  const picker = h("input", { type: "file", hidden: true });
  const preview = h("div.table-preview");
  const drop = h(
    "div.drop",
    picker,
    preview,
    button("button", "Choose a table", () => picker.click()),
  );
  const text = h("select");
  const textField = field("Message", text, "The column that each row sends to the agent");
  const args = (agent.args ?? []).map((arg) => {
    const control = Object.assign(argControl(arg), { required: false });
    const hint = "For each row that has no such cell";
    return [arg, kept(`${draft}arg/${arg.name}`, control), field(arg.name, control, hint)];
  });
  const models = modelFields(agent, draft);
  const jobs = kept(`${draft}jobs`, h("input", { type: "number", min: 1, placeholder: "8" }));
  const budget = kept(`${draft}budget`, h("input", { placeholder: "None" }));
  let table = null;

  async function take(file) {
    if (file.size > upload_bytes)
      throw new Error(
        `${file.name} is too large to upload. Split it, or raise text_bytes under [limits].`,
      );
    const [upload] = await uploadsOf([file]);
    const { size, columns, sample, filled } = await post("tables", { agent: name, table: upload });
    table = upload;
    await keepFiles(draft, [file]);
    fill(
      preview,
      h("p", h("b", file.name), h("small", size)),
      h(
        "div",
        h(
          "table",
          cells("th", columns),
          sample.map((row) => cells("td", row)),
        ),
      ),
    );
    const options = columns.map((column) => new Option(column, column));
    fill(text, new Option("Automatic: “text”, or the only column", ""), options);
    text.value = columns.includes(recall(`${draft}text`)) ? recall(`${draft}text`) : "";
    textField.hidden = false;
    for (const [arg, , label] of args) label.hidden = filled.includes(arg.name);
  }

  picker.onchange = action(() =>
    take(picker.files[0])
      .then(key.renew)
      .finally(() => (picker.value = "")),
  );
  text.oninput = () => keep(`${draft}text`, text.value);
  drop.ondragover = (event) => event.preventDefault();
  drop.ondrop = action(({ dataTransfer: { files } }) => files[0] && take(files[0]).then(key.renew));
  textField.hidden = true;
  fill(
    preview,
    h("p.faint", "Drop a CSV, TSV or JSON Lines file here, or a file with a message on each line."),
  );
  for (const file of await recallFiles(draft)) await take(file).catch(complain);

  const start = action(async () => {
    if (!table) throw new Error("Choose a table first.");
    const { id } = await post("batches", {
      key: key.value,
      agent: name,
      table,
      text: text.value || null,
      args: valuesOf(args.filter(([, , label]) => !label.hidden)),
      jobs: jobs.valueAsNumber || null,
      budget: budget.value,
      ...models.values(),
    });
    forgetAll(draft);
    await keepFiles(draft, []);
    location.hash = `#/batch/${id}`;
  });
  const form = h(
    "form",
    { onsubmit: start, oninput: key.renew },
    drop,
    textField,
    args.map(([, , label]) => label),
    models.fields,
    h(
      "div.roles",
      field("Rows at once", jobs, "Up to 256"),
      field("Budget", budget, "For the whole batch: tokens, or dollars such as $2"),
    ),
    h("button.primary", "Start the batch"),
  );
  const single = h("a.button", { href: `#/start/${encodeURIComponent(name)}` }, "Run once");
  return h(
    "div.sheet",
    h("header", h("h1", `${name} on a table`), single),
    h("p.faint", "Each row is a run of its own. A column fills the arg of the same name."),
    form,
  );
}

const cells = (tag, texts) =>
  h(
    "tr",
    texts.map((text) => h(tag, { dir: "auto" }, text)),
  );
