// Building elements. A string is always text; only `rendered` and `fragment` take markup.

const trust = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("rendered", trust) ?? trust;

/** h("a.button", {href, onclick, "aria-label": "…"}, ...children); falsy children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  fill(element, ...children);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

/** `html` must come from the server's renderer. */
export function fragment(html) {
  const template = h("template", { innerHTML: policy.createHTML(html) });
  for (const link of template.content.querySelectorAll("a")) link.target = "_blank";
  return template.content;
}

export const rendered = (html) => html && h("div.prose", { dir: "auto" }, fragment(html));

/** Lines of a file, numbered from `first`, with the line `cited` marked. */
export function numberedLines(lines, first, cited) {
  const row = (text, at) =>
    h(first + at === cited ? "div.cited" : "div", h("span", `${first + at}`), text);
  return h("pre.lines", lines.map(row));
}

export const clearAlerts = () => fill(document.querySelector("#alerts"));

export function complain(error) {
  if (error.name === "AbortError") return;
  const alerts = document.querySelector("#alerts");
  const dismiss = h("button.plain", { onclick: () => fill(alerts) }, "Dismiss");
  const href = error.remedy?.run && `#/run/${encodeURIComponent(error.remedy.run)}`;
  const way = href && href !== location.hash && h("a", { href }, "Open the run");
  const setup = error.code === "no_model" && h("a", { href: "#/models" }, "Choose a model");
  const selector = error.isLost ? "div.alert.lost" : "div.alert";
  fill(alerts, h(selector, h("span", error.message), way, setup, dismiss));
}

let heldNews = "";

/** Tells of something that went well. A change of view clears the alerts, so it may have to wait. */
export function inform(news, { isForNextView = false } = {}) {
  const alerts = document.querySelector("#alerts");
  heldNews = isForNextView ? news : "";
  if (isForNextView || !news) return;
  const dismiss = h("button.plain", { onclick: () => fill(alerts) }, "Dismiss");
  fill(alerts, h("div.alert.news", h("span", news), dismiss));
}

export const tellHeldNews = () => inform(heldNews);

/** `content(answer)` gives the dialog's parts. The result is the answer, or null after Escape. */
export function modal(title, content) {
  return new Promise((resolve) => {
    const answer = (value) => (resolve(value), dialog.close());
    const dialog = h("dialog.asking", { "aria-label": title }, h("h2", title), content(answer));
    dialog.onclose = () => (resolve(null), dialog.remove());
    document.querySelector("main").append(dialog);
    dialog.showModal();
  });
}

/** Puts in `place` buttons that call `turnTo(page)`, unless there is only one page. */
export function fillPager(place, { page, pages }, turnTo) {
  const focused = place.contains(document.activeElement) && document.activeElement.textContent;
  const to = (label, target) => {
    const control = button("button", label, () => turnTo(target));
    return Object.assign(control, { disabled: target === page || target < 1 || target > pages });
  };
  const where = h("small", `Page ${page.toLocaleString("en")} of ${pages.toLocaleString("en")}`);
  const parts = [
    to("First", 1),
    to("Previous", page - 1),
    where,
    to("Next", page + 1),
    to("Last", pages),
  ];
  fill(place, pages > 1 && h("div.controls.pager", parts));
  if (!focused) return;
  const enabled = [...place.querySelectorAll("button:enabled")];
  const nearest = enabled.at(page === 1 ? 0 : -1);
  (enabled.find(({ textContent }) => textContent === focused) ?? nearest)?.focus();
}

/** The server has answered, so an alert that it doesn't is out of date. */
export const clearLost = () => document.querySelector("#alerts .lost")?.remove();

/** A handler that ignores repeats while it works, and shows its failure. */
export function action(work) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy) return;
    const target = event?.currentTarget;
    isBusy = true;
    target?.setAttribute("aria-busy", "true");
    clearAlerts();
    try {
      await work(event);
    } catch (error) {
      complain(error);
    } finally {
      isBusy = false;
      target?.removeAttribute("aria-busy");
    }
  };
}

export const button = (selector, label, work) =>
  h(selector, { type: "button", onclick: action(work) }, label);

export const statusMark = (status) => h("span.status", { "data-status": status }, status);

export const field = (label, control, hint) =>
  h("label.field", h("span", h("b", label), hint && h("small", hint)), control);

export function debounced(work, milliseconds) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, milliseconds);
  };
}
