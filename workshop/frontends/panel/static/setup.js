// Choosing the default model, and entering a provider's key. A key is never kept in the browser.

import { get, post } from "./api.js";
import { action, button, complain, field, fill, h, inform, sheet } from "./dom.js";
import { forgetCatalog } from "./fields.js";

export async function setupView(_, signal, reopen) {
  const { choices, selected } = await get("providers", signal);
  const changed = async ({ news }) => {
    forgetCatalog();
    await reopen();
    inform(news);
  };
  const saved = async (model) => {
    const { news } = await post("models", { model });
    if (selected) return changed({ news });
    forgetCatalog();
    inform(news, { isForNextView: true });
    location.hash = "#/";
  };
  const lead = selected
    ? ["Runs use ", h("code", selected), " unless you choose another."]
    : "Choose a model to start with. You can change it here at any time.";
  const providers = choices.map((choice) => provider(choice, selected, saved, changed));
  return sheet("Models", {}, h("p.faint", lead), h("div.providers", providers, newServer(changed)));
}

const addressBox = (value) =>
  h("input", { type: "url", required: true, value, placeholder: "http://127.0.0.1:8080/v1" });

function newServer(changed) {
  const name = h("input", { required: true, autocapitalize: "off", placeholder: "home" });
  const address = addressBox("");
  const onsubmit = action(async () => {
    const provider = name.value.trim().toLowerCase();
    await changed(await post("providers", { provider, url: address.value }));
    document.querySelector(`[data-provider="${CSS.escape(provider)}"]`)?.click();
  });
  return h(
    "details.provider",
    { name: "provider" },
    h("summary", h("b", "Another server"), h("small", "any that speaks Chat Completions")),
    h(
      "form",
      { onsubmit },
      field("Name", name, "It goes before the slash, as in home/qwen3"),
      field("Its address", address),
      h("button.primary", "Add the server"),
    ),
  );
}

function provider(choice, selected, saved, changed) {
  const body = h("div");
  // Each embedded model is a choice of its own.
  const isInUse =
    choice.provider === "local"
      ? selected === choice.model
      : selected?.startsWith(`${choice.provider}/`);
  const summary = h(
    "summary",
    { "data-provider": choice.provider },
    h("b", choice.label),
    isInUse && h("mark", "in use"),
    h("small", choice.hint),
  );
  const element = h("details.provider", { name: "provider" }, summary, body);
  const keyPath = `keys/${encodeURIComponent(choice.provider)}`;

  function askForKey() {
    const box = h("input", { type: "password", required: true, autocomplete: "off" });
    const onsubmit = action(async () => {
      const { news } = await post(keyPath, { key: box.value });
      box.value = "";
      forgetCatalog();
      Object.assign(choice, { needs_key: false, has_stored_key: true });
      summary.lastChild.textContent = "with your stored key";
      inform(news);
      await askForModel();
    });
    const hint = "It is stored on the server, in a file that only you can read";
    fill(
      body,
      h("form", { onsubmit }, field("API key", box, hint), h("button.primary", "Save the key")),
    );
    box.focus();
  }

  async function askForModel() {
    const box = h("input", { required: true, value: (isInUse ? selected : choice.model) ?? "" });
    const address = choice.url !== null && addressBox(choice.url);
    async function saveAddress() {
      if (!address || address.value === choice.url) return;
      inform((await post("providers", { provider: choice.provider, url: address.value })).news);
      forgetCatalog();
      choice.url = address.value;
      summary.lastChild.textContent = `a server at ${new URL(choice.url).host}`;
    }
    const listed = h("datalist", { id: `models-of-${choice.label.replace(/\W/g, "")}` });
    const problems = h("p.fault");
    box.setAttribute("list", listed.id);
    const prefix = `${choice.provider}/`;
    const onsubmit = action(async () => {
      await saveAddress();
      await saved(prefix + box.value.trim().replace(new RegExp(`^${prefix}`), ""));
    });
    const remove = async () => changed(await post(`${keyPath}/delete`));
    const controls = h(
      "div.controls",
      h("button.primary", "Use this model"),
      choice.takes_key &&
        button("button", choice.has_stored_key ? "Replace the key" : "Enter a key", askForKey),
      choice.has_stored_key && button("button", "Remove the key", remove),
    );
    const connect = action(() => saveAddress().then(askForModel));
    fill(
      body,
      address &&
        h("form.address", { onsubmit: connect }, field("Address", address), h("button", "Connect")),
      h("form", { onsubmit }, field("Model", box), listed, problems, controls),
    );
    const known = await get(`models?provider=${encodeURIComponent(choice.provider)}`);
    fill(
      listed,
      known.models.map((model) => new Option(model)),
    );
    problems.textContent = known.problems.join("\n");
    box.value ||= known.models[0] ?? "";
  }

  element.ontoggle = () => {
    if (!element.open) fill(body);
    else if (choice.needs_key) askForKey();
    else askForModel().catch(complain);
  };
  return element;
}
