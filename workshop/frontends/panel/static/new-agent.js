// Making an agent in the project.

import { get, post } from "./api.js";
import { action, field, h } from "./dom.js";
import { forgetAll, kept } from "./kept.js";

/** Makes an agent in the project and opens it. Returns false if the user thinks better of it. */
export async function createAgent(body) {
  const { agents } = await get("agents");
  const hidden = agents.find(({ name }) => name === body.name.trim().replace(/\.md$/i, ""));
  const whose = { builtin: "the built-in", user: "your own" }[hidden?.origin];
  if (whose && !confirm(`This will hide ${whose} ${hidden.name} in this project. Go on?`))
    return false;
  const { name } = await post("agents", body);
  location.hash = `#/edit/${encodeURIComponent(name)}`;
  return true;
}

export async function newAgentView(_, signal) {
  const { agents } = await get("agents", signal);
  const name = h("input", { required: true, placeholder: "my-helper", "data-focus": "" });
  const original = h(
    "select",
    new Option("The starter: a chat with one tool", ""),
    agents.filter((agent) => !agent.error).map((agent) => new Option(agent.name, agent.name)),
  );
  const create = action(async () => {
    const body = { name: name.value, original: original.value || null };
    if (await createAgent(body)) forgetAll("new/");
  });
  return h(
    "div.sheet",
    h("header", h("h1", "New agent")),
    h("p.faint", "An agent is one Markdown file in this project's agents folder."),
    h(
      "form",
      { onsubmit: create },
      field("Name", kept("new/name", name)),
      field("Begin with", kept("new/original", original)),
      h("button.primary", "Create"),
    ),
  );
}
