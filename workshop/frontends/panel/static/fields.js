// Forms that keep what is typed in them, and the fields that several of them share.

import { get, newKey } from "./api.js";
import { action, field, h } from "./dom.js";
import { keep, recall } from "./storage.js";

const OTHER = "\0";

/**
 * A form whose named controls keep their values in the browser, under the name `draft`.
 *
 * `submit(values, key)` gets those that the user has changed, where a name such as "args/topic" is
 * a member of `args`. The key is the same until the form changes, so a retry starts nothing twice.
 */
export function draftForm(draft, submit, ...children) {
  const form = h("form", children);
  const valueOf = (control) => control.chosen ?? control.value;

  form.saved = () => recall(draft)?.values ?? {};
  /** Call this again once controls have been added. */
  form.restore = () => {
    for (const [name, value] of Object.entries(form.saved())) {
      const control = form.elements.namedItem(name);
      if (control?.choose) control.choose(value);
      else if (control) control.value = value;
      if (control?.selectedIndex < 0) control.selectedIndex = 0; // That choice has gone.
    }
  };
  form.save = (changes) => keep(draft, { key: newKey(), values: { ...form.saved(), ...changes } });
  form.forget = () => keep(draft, null);
  form.values = () => {
    const values = {};
    for (const control of form.querySelectorAll("[name]:not([hidden] *)")) {
      const [name, member] = control.name.split(/\/(.*)/);
      if (valueOf(control) === (control.usual ?? "")) continue;
      if (member) (values[name] ??= {})[member] = valueOf(control);
      else values[name] = valueOf(control);
    }
    return values;
  };
  for (const change of ["input", "picked"])
    form.addEventListener(change, ({ target }) => {
      if (target.name) form.save({ [target.name]: valueOf(target) });
    });
  form.onsubmit = action(() => {
    if (!recall(draft)) form.save({});
    return submit(form.values(), recall(draft).key);
  });
  form.restore();
  return form;
}

/** A menu of `choices`, after one labelled `unset` that stands for none of them. */
export function menuOf(name, unset, choices) {
  const options = choices.map((choice) => new Option(choice, choice));
  return h("select", { name }, new Option(unset, ""), options);
}

let asking;

function catalog() {
  asking ??= get("models").catch((error) => {
    forgetCatalog(); // The next menu asks again.
    return { models: [], roles: {}, problems: [error.message] };
  });
  return asking;
}

export const forgetCatalog = () => void (asking = undefined);

/**
 * A menu of models. It works at once, and fills when the providers have answered.
 * `unset(catalog)` names the choice of no model.
 */
export function modelMenu({ unset, onpick = () => {}, ...properties }) {
  const none = new Option(unset ? "Default" : "Choose a model", "");
  const other = new Option("Another…", OTHER);
  const menu = h("select", { ...properties, chosen: "" }, none, other);

  const offer = (model) => {
    if (![...menu.options].some(({ value }) => value === model)) other.before(new Option(model));
  };
  menu.choose = (model) => {
    offer((menu.chosen = model ?? ""));
    menu.value = menu.chosen;
  };
  // Arrow keys change a closed menu at each press, so their choice waits for Enter or a Tab.
  let isBrowsing = false;
  menu.onkeydown = (event) => {
    if (event.key === "Enter") pick();
    if (event.key === "Escape" && menu.value !== menu.chosen) {
      menu.value = menu.chosen;
      event.stopPropagation();
    }
    isBrowsing = !(event.altKey || [" ", "Enter", "F4"].includes(event.key)); // these open it
  };
  menu.onpointerdown = () => void (isBrowsing = false);
  menu.onchange = () => isBrowsing || pick();
  menu.onblur = () => pick();
  const pick = () => {
    const { chosen: before, value } = menu;
    menu.value = before; // the dialog takes the focus, which comes here again
    const typed = value === OTHER ? prompt("A model, as provider/model[:effort]") : value;
    menu.choose(typed?.trim() ?? before);
    if (menu.chosen === before) return;
    menu.dispatchEvent(new Event("picked", { bubbles: true }));
    onpick(menu.chosen);
  };
  none.hidden = none.disabled = !unset;
  catalog().then((known) => {
    known.models.forEach(offer);
    if (unset) none.text = unset(known);
  });
  return menu;
}

/** The menus for the run's model and for each role. */
export function modelFields(agent) {
  const usual = (model, otherwise) => (model ? `Default (${model})` : otherwise);
  const unset = ({ selected }) => usual(agent.model ?? selected, "None");
  const roles = agent.roles.map(({ name, description }) => {
    const unset = ({ roles }) => usual(roles[name], "The run's model");
    return field(name, modelMenu({ name: `roles/${name}`, unset }), description);
  });
  const problems = h("p.fault");
  catalog().then((known) => (problems.textContent = known.problems.join("\n")));
  return [field("Model", modelMenu({ name: "model", unset })), h("div.roles", roles), problems];
}

/** The fields that say how results are scored. `expected` is the control for the column. */
export function scoringFields(expected, agents, unset) {
  const judges = agents.filter(({ error }) => !error).map(({ name }) => name);
  return h(
    "div.roles",
    field("Expected", expected, "The column that has the right results"),
    field("Judge", menuOf("judge", unset, judges), "An agent that returns pass and reason"),
  );
}

export const budgetField = (hint) =>
  field("Budget", h("input", { name: "budget", placeholder: "None" }), hint);

export function argControl(arg) {
  const value = String(arg.default ?? "");
  // Only text can be emptied.
  const required = value ? arg.type !== "string" : !arg.optional && arg.default === null;
  const shared = { name: `args/${arg.name}`, value, usual: value, required };
  if (arg.type === "string") return h("textarea", { ...shared, rows: 2 });
  if (arg.type === "boolean") {
    const choices = [new Option("—", ""), new Option("Yes", true), new Option("No", false)];
    return h("select", shared, choices);
  }
  return h("input", { type: "number", step: arg.type === "integer" ? "1" : "any", ...shared });
}
