// A menu of models. It works at once, and fills when the providers have answered.

import { get } from "./api.js";
import { h } from "./dom.js";

const OTHER = "\0";
let asking;

export function catalog() {
  asking ??= get("models").catch((error) => {
    forgetCatalog(); // The next menu asks again.
    return { models: [], roles: {}, problems: [error.message] };
  });
  return asking;
}

export const forgetCatalog = () => void (asking = undefined);

/** `unset(catalog)` names the choice of no model. */
export function modelMenu({ unset, onpick = () => {} }) {
  const none = new Option("Default", "");
  const other = new Option("Another…", OTHER);
  const menu = h("select", none, other);
  let chosen = "";

  const offer = (model) => {
    if (![...menu.options].some(({ value }) => value === model)) other.before(new Option(model));
  };
  menu.choose = (model) => {
    offer((chosen = model ?? ""));
    menu.value = menu.chosen = chosen;
  };
  // Arrow keys change a closed menu at each press, so their choice waits for Enter or a Tab.
  let isBrowsing = false;
  menu.onkeydown = (event) => {
    if (event.key === "Enter") pick();
    if (event.key === "Escape" && menu.value !== chosen) {
      menu.value = chosen;
      event.stopPropagation();
    }
    isBrowsing = !(event.altKey || [" ", "Enter", "F4"].includes(event.key)); // these open it
  };
  menu.onpointerdown = () => void (isBrowsing = false);
  menu.onchange = () => isBrowsing || pick();
  menu.onblur = () => pick();
  const pick = () => {
    const [before, value] = [chosen, menu.value];
    menu.value = before; // the dialog takes the focus, which comes here again
    const typed = value === OTHER ? prompt("A model, as provider/model[:effort]") : value;
    menu.choose(typed?.trim() ?? before);
    if (chosen === before) return;
    menu.dispatchEvent(new Event("picked", { bubbles: true }));
    onpick(chosen);
  };
  none.hidden = none.disabled = !unset;
  if (!unset) none.text = "Choose a model";
  catalog().then((known) => {
    known.models.forEach(offer);
    if (unset) none.text = unset(known);
  });
  return menu;
}
