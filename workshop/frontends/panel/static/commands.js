// Draws what slash commands show and ask. The server runs them (panel/commands.py).

import { h, inform, modal, rendered } from "./dom.js";

/** Gives the answer to a command's question, or null if the user declines. */
export function ask({ title, shown, items }) {
  return modal("dialog.asking", title, (answer) => {
    const row = ({ value, name, detail }) => option(h("span", name), detail, () => answer(value));
    const close = h("button", { onclick: () => answer(null) }, items ? "Cancel" : "Close");
    const options = items && h("ul.plan.options", items.map(row));
    return [h("h2", title), shown.map(part), options, h("div.controls", close)];
  });
}

/** Notes are told as news. A list or a diff gets a dialog. */
export function show(line, shown, options) {
  if (shown.some(({ items, changes }) => items || changes)) ask({ title: line, shown });
  else inform(shown.map(({ text }) => text).join("\n"), options);
}

function part({ text, items, changes }) {
  const row = ({ name, detail, is_warning }) =>
    h(is_warning ? "li.warned" : "li", h("code", name), h("span", detail));
  return [
    text && h("p", text),
    items?.length && h("ul.plan.listing", items.map(row)),
    changes && h("div.plan", changes.map((change) => changedFile(change, changes.length === 1))),
  ];
}

/** The commands that begin with what has been typed, as rows that call `take(name)`. */
export function completions(typed, commands, take) {
  return Object.entries(typed.startsWith("/") ? commands : {})
    .filter(([name]) => `/${name}`.startsWith(typed.toLowerCase()))
    .map(([name, about]) => option(h("code", `/${name}`), about, () => take(name)));
}

const option = (name, detail, onclick) =>
  h("li", h("button.plain", { type: "button", onclick }, name, detail && h("small", detail)));

export function changedFile({ name, kind, added, removed, html }, open) {
  const counts = [added && h("ins", `+${added}`), removed && h("del", `−${removed}`)];
  const summary = h("summary", h("code", name), h("small", kind), counts);
  return h("details.fold.tool", { open }, summary, rendered(html));
}
