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

/**
 * Like `fill`, but it changes only what differs, so the focus, a selection, a scroll position and
 * an open fold all stay. A `key` tells an element from others of its tag and class.
 */
export function redraw(place, ...children) {
  const focused = document.activeElement;
  patch(place, h("div", children));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // It has moved.
}

/** For `redraw`: an element that is made once, and left alone for as long as its key is drawn. */
export const once = (key, make) => h("template", { key, make });

function patch(place, model) {
  const spare = [...place.childNodes];
  const nodes = [...model.childNodes].map((node) => {
    const at = spare.findIndex((old) => old.key === node.key && (node.make || isAlike(old, node)));
    const [old] = at < 0 ? [] : spare.splice(at, 1);
    if (node.make) return old ?? Object.assign(node.make(), { key: node.key });
    if (node instanceof Text) return old ?? node;
    if (old) copyTraits(node, old);
    patch(old ?? node, h("div", [...node.childNodes]));
    return old ?? node;
  });
  for (const node of spare) node.remove();
  nodes.forEach((node, at) => {
    if (place.childNodes[at] !== node) place.insertBefore(node, place.childNodes[at] ?? null);
  });
}

const isAlike = (one, other) =>
  ["nodeName", "className", "nodeValue"].every((trait) => one[trait] === other[trait]);

// `open` and `aria-busy` are the user's doing. The policy takes a style only as a property.
function copyTraits(from, to) {
  for (const name of new Set([...from.getAttributeNames(), ...to.getAttributeNames()])) {
    const value = from.getAttribute(name);
    if (["open", "aria-busy"].includes(name) || value === to.getAttribute(name)) continue;
    if (name === "style") to.style = value;
    else if (value === null) to.removeAttribute(name);
    else to.setAttribute(name, value);
  }
  Object.assign(to, { onclick: from.onclick, ontoggle: from.ontoggle });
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

const alerts = document.querySelector("#alerts");
let heldNews = "";

export const clearAlerts = () => fill(alerts);

function alert(selector, message, ...links) {
  const dismiss = h("button.plain", { onclick: clearAlerts }, "Dismiss");
  fill(alerts, h(selector, h("span", message), links, dismiss));
}

export function complain({ name, message, code, remedy, isLost }) {
  if (name === "AbortError") return;
  const href = remedy?.run && linkTo("run", remedy.run);
  const way = href && href !== location.hash && h("a", { href }, "Open the run");
  const setup = code === "no_model" && h("a", { href: "#/models" }, "Choose a model");
  alert(isLost ? "div.alert.lost" : "div.alert", message, way, setup);
}

/** Tells of something that went well. A change of view clears the alerts, so it may have to wait. */
export function inform(news, { isForNextView = false } = {}) {
  heldNews = isForNextView ? news : "";
  if (news && !isForNextView) alert("div.alert.news", news);
}

export const tellHeldNews = () => inform(heldNews);

/** `content(answer)` gives the dialog's parts. The result is the answer, or null after Escape. */
export function modal(selector, title, content) {
  return new Promise((resolve) => {
    const answer = (value) => (resolve(value), dialog.close());
    const dialog = h(selector, { "aria-label": title, closedBy: "any" }, content(answer));
    dialog.onclose = () => (resolve(null), dialog.remove());
    document.querySelector("main").append(dialog);
    dialog.showModal();
  });
}

/** Buttons that call `turnTo(page)`, unless there is only one page. */
export function pager({ page, pages }, turnTo) {
  const to = (label, target) => {
    async function turn({ currentTarget: pressed }) {
      await turnTo(target);
      const enabled = [...(pressed.parentNode?.querySelectorAll(":enabled") ?? [])];
      if (pressed.disabled) enabled.at(target === 1 ? 0 : -1)?.focus();
    }
    const disabled = target === page || target < 1 || target > pages;
    return button("button", label, turn, { disabled });
  };
  const where = h("small", `Page ${page.toLocaleString("en")} of ${pages.toLocaleString("en")}`);
  const back = [to("First", 1), to("Previous", page - 1)];
  return pages > 1 && h("div.controls.pager", back, where, to("Next", page + 1), to("Last", pages));
}

/** The server has answered, so an alert that it doesn't is out of date. */
export const clearLost = () => document.querySelector("#alerts .lost")?.remove();

/** A handler that ignores repeats while it works, and shows its failure. */
export function action(work) {
  return async (event) => {
    event?.preventDefault();
    const target = event?.currentTarget;
    if (target?.ariaBusy) return;
    target?.setAttribute("aria-busy", "true");
    clearAlerts();
    try {
      await work(event);
    } catch (error) {
      complain(error);
    } finally {
      target?.removeAttribute("aria-busy");
    }
  };
}

export const button = (selector, label, work, traits) =>
  h(selector, { type: "button", onclick: action(work), ...traits }, label);

/** A button that calls `take(files)` with those that the user picks. */
export function fileButton(selector, label, take, multiple = false) {
  const picker = h("input", { type: "file", multiple });
  picker.onchange = action(() => {
    const files = [...picker.files];
    picker.value = "";
    return take(files);
  });
  return button(selector, label, () => picker.click());
}

/** The address of a view, as main.js reads it. */
export const linkTo = (view, subject, place) =>
  `#/${view}/${encodeURIComponent(subject)}${place ? `/${place}` : ""}`;

/** A page under a title, beside which `links` has the address for each label. */
export function sheet(title, links, ...body) {
  const controls = Object.entries(links).map(([label, href]) => h("a.button", { href }, label));
  return h("div.sheet", h("header", h("h1", title), h("div.controls", controls)), body);
}

export function facts(...parts) {
  const spans = parts.map((part) => (part && typeof part === "string" ? h("span", part) : part));
  return h("small.facts", spans);
}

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
