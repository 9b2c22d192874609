// The pane beside a run. It outlives each reopening of the run, so an edit keeps its place.

import { get } from "./api.js";
import { changedFile } from "./commands.js";
import { button, complain, fill, fillPager, fragment, h, numberedLines, statusMark } from "./dom.js";
import { age } from "./sidebar.js";

// Each tab has a label, and a function of (pane, signal, place) that gives an element. That may
// have `onshown()`, and `refresh()` for when the run has moved on.
const TABS = {
  timeline: ["Timeline", timelineTab],
  source: ["Code", async (...given) => (await import("./editor.js")).sourceTab(...given)],
  changes: ["Changes", changesTab],
  branches: ["Branches", branchesTab],
};
const REFRESH_MS = 700;
const MOST_INDENTS = 6;
const MOST_UNFOLDED = 5;
const BUSY = "A turn is under way; stop it first";
const MOST_BRANCH_INDENTS = 5;

export class Pane {
  element = h("aside.pane", { hidden: true });
  switcher = h("div.tabs", { role: "group", "aria-label": "Beside the run" });
  view; // the RunView that is shown now
  #buttons = new Map();
  #tab = null;
  #content;
  #leaving = new AbortController();
  #timer;

  constructor(signal) {
    this.signal = signal;
    this.#buttons.set(
      null,
      button("button.back", "Run", () => this.close()),
    );
    for (const [tab, [label]] of Object.entries(TABS)) {
      const toggle = () => (this.#tab === tab ? this.close() : this.open(tab));
      this.#buttons.set(tab, button("button", label, toggle));
    }
    this.switcher.append(...this.#buttons.values());
    this.#mark(null);
  }

  /** The pane that was open stays so after a reload, and in the next run that has it. */
  attach(view) {
    const isFirst = !this.view;
    this.view = view;
    this.#buttons.get("source").hidden = !view.run.sources.length;
    this.#buttons.get("changes").hidden = !view.run.takes_input;
    if (!isFirst) return this.refreshSoon();
    const family = sessionStorage.getItem("branches") ?? ""; // as that tab last drew it
    this.showBranches(view.run.parent || family.includes(view.run.id));
    const tab = sessionStorage.getItem("pane");
    const hasRoom = matchMedia("(min-width: 64.01rem)").matches;
    if (hasRoom && tab && this.#buttons.get(tab)?.hidden === false)
      this.open(tab, { isQuiet: true });
  }

  showBranches(hasBranches) {
    this.#buttons.get("branches").hidden = !hasBranches;
  }

  async open(tab, place) {
    this.#leaving.abort();
    this.#leaving = new AbortController();
    const signal = AbortSignal.any([this.signal, this.#leaving.signal]);
    this.#mark(tab);
    sessionStorage.setItem("pane", tab);
    this.#content = null;
    fill(this.element);
    const [, draw] = TABS[tab];
    const content = await draw(this, signal, place).catch((error) => {
      const again = button("button", "Try again", () => this.open(tab, place));
      return h("div.empty", h("p.fault", error.message), again);
    });
    if (signal.aborted) return;
    fill(this.element, (this.#content = content));
    content.onshown?.();
  }

  close() {
    this.#leaving.abort();
    this.#mark(null);
    sessionStorage.removeItem("pane");
    this.#content = null;
    fill(this.element);
  }

  /** On a narrow screen the pane covers the run. */
  uncover() {
    if (!this.view.transcript.element.checkVisibility()) this.close();
  }

  /** One refresh is under way at a time, since each reads the whole run. */
  refreshSoon() {
    const refresh = async () => {
      this.#timer.isDue = Boolean(this.#tab && !this.#content); // What is loading may be stale.
      await this.#content?.refresh?.().catch(() => {}); // The run's own view tells of a fault.
      const { isDue } = this.#timer;
      this.#timer = null;
      if (isDue && !this.signal.aborted) this.refreshSoon();
    };
    if (!this.#timer) setTimeout(refresh, REFRESH_MS);
    this.#timer = { isDue: true };
  }

  #mark(tab) {
    this.#tab = tab;
    this.element.hidden = !tab;
    for (const [name, control] of this.#buttons) control.setAttribute("aria-pressed", name === tab);
  }
}

/** Sections, tasks, rounds and tools as bars. The server scales them (panel/timeline.py). */
async function timelineTab(pane, signal) {
  const total = h("small.facts");
  const chart = h("div.chart");
  const foot = h("div");
  const element = h("div.timeline", h("header", h("h2", "Timeline"), total), chart, foot);
  let wanted = 0; // The last page follows the run.
  let opened = null;
  let drawn = "";

  async function refresh() {
    const page = await get(`${pane.view.path}/timeline?page=${wanted}`, signal);
    if (drawn === (drawn = JSON.stringify(page))) return;
    const { time, tokens, cost } = page.total;
    const facts = [time, tokens && `${tokens} tokens`, cost];
    fill(
      total,
      facts.map((fact) => fact && h("span", fact)),
    );
    element.classList.toggle("has-cost", Boolean(cost));
    const focused = document.activeElement.closest(".span")?.dataset.seq;
    const none = h("div.empty", h("p", "Nothing has happened in this run yet."));
    fill(chart, page.bars.length ? [axis(page.ticks), page.bars.map((bar) => row(bar, page))] : none);
    chart.querySelector(`[data-seq="${focused}"] summary`)?.focus({ preventScroll: true });
    const turn = (to) => ((wanted = to < page.pages ? to : 0), refresh());
    fillPager(foot, page, turn);
  }

  function row(bar, { places }) {
    const fillOf = h("i");
    fillOf.style.left = `min(${100 * bar.left}%, 100% - 3px)`;
    fillOf.style.width = `${100 * bar.width}%`;
    const name = h("span.name", h("b", bar.label), h("small", { dir: "auto" }, bar.detail));
    name.style.setProperty("--depth", Math.min(bar.depth, MOST_INDENTS));
    const figures = ["time", "tokens", "cost"].map((kind) => h(`small.${kind}`, bar[kind]));
    const traits = { "data-kind": bar.kind, "data-state": bar.state, "data-seq": bar.seq };
    const summary = h("summary", name, h("span.track", fillOf), figures);
    const span = h("details.span", { ...traits, name: "span", open: bar.seq === opened }, summary);
    const describe = () => span.append(about(bar, places[bar.place], pane));
    if (span.open) describe();
    span.ontoggle = () => {
      if (span.open && span.lastChild === summary) describe();
      if (span.open || opened === bar.seq) opened = span.open ? bar.seq : null;
    };
    return span;
  }

  await refresh();
  return Object.assign(element, { refresh });
}

function axis(ticks) {
  const scale = h(
    "span.scale",
    ticks.map((tick) => h("small", tick)),
  );
  const heads = ["Time", "Tokens", "Cost"].map((head) => h(`small.${head.toLowerCase()}`, head));
  return h("div.axis", h("span"), scale, heads);
}

function about(bar, source, pane) {
  const facts = [bar.state, bar.detail, bar.usage, bar.cost, bar.time].filter(Boolean);
  const edit = () => pane.open("source", { ...source, isEditing: true });
  const prompt = bar.kind === "tool" ? "Prompt that asked for it" : "Prompt";
  return h(
    "div.about",
    h("small", { dir: "auto" }, facts.join(" · ")),
    bar.error && h("p.fault", bar.error),
    source && numberedLines(source.lines, source.first, source.line),
    h(
      "div.controls",
      bar.round && button("button", prompt, () => pane.view.openPrompt(bar.round)),
      source?.name && button("button", `Edit line ${source.line}`, edit),
      bar.place && h("code.faint", bar.place),
    ),
  );
}

/** What a turn did to the workspace's files. */
async function changesTab(pane, signal) {
  const element = h("div.changes");
  let wanted = 0; // The last turn follows the run.
  let drawn = "";

  async function refresh() {
    const { view } = pane;
    const found = await get(`${view.path}/changes?turn=${wanted}`, signal);
    if (drawn === (drawn = JSON.stringify([found, view.isBusy]))) return;
    const { turns, turn, later_turns, changes, can_unrestore } = found;
    const options = turns.map(({ turn, text }) => new Option(`${turn}. ${text}`, turn));
    const onchange = ({ target }) => ((wanted = target.value), refresh().catch(complain));
    const label = later_turns ? "Undo from this turn on" : "Undo this turn";
    const press = (line) => pane.view.press(line).then(() => pane.refreshSoon());
    const buttons = [
      can_unrestore && button("button", "Take back the restore", () => press("/unrestore")),
      turn && button("button", label, () => press(`/fork ${turn}`)),
    ].filter(Boolean);
    if (view.isBusy)
      for (const control of buttons) Object.assign(control, { disabled: true, title: BUSY });
    const none = turn ? "This turn changed no file." : "No turn has changed a file yet.";
    fill(
      element,
      h(
        "header",
        h("h2", "Changes"),
        turn && h("select", { value: turn, onchange, "aria-label": "Turn" }, options),
        h("div.controls", buttons),
      ),
      h(
        "div.listed",
        changes.map((change) => changedFile(change, changes.length <= MOST_UNFOLDED)),
        !changes.length && h("div.empty", h("p", none)),
      ),
    );
  }

  await refresh();
  return Object.assign(element, { refresh });
}

/** A run and its forks, as the branches of one conversation. */
async function branchesTab(pane, signal) {
  const list = h("ul.listed.branches");
  let drawn = "";

  async function refresh() {
    const { branches } = await get(`${pane.view.path}/branches`, signal);
    if (drawn === (drawn = JSON.stringify(branches))) return;
    sessionStorage.setItem("branches", branches.map(({ id }) => id).join());
    fill(
      list,
      branches.map((branch) => branchRow(branch, pane.view.run.id)),
    );
  }

  await refresh();
  const onshown = () =>
    list.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  return h("div", { refresh, onshown }, h("header", h("h2", "Branches")), list);
}

function branchRow({ id, depth, parting, message, reply_html, error, status, updated }, current) {
  const reply = fragment(reply_html).textContent.trim();
  const item = h(
    depth ? "li.forked" : "li",
    h(
      "a.tile",
      { href: `#/run/${id}`, "aria-current": id === current },
      h(
        "small.facts",
        h("span", parting),
        statusMark(status),
        h("time", age(updated)),
      ),
      message && h("b", { dir: "auto" }, message),
      reply && h("p", { dir: "auto" }, reply),
      error && h("p.fault", { dir: "auto" }, error),
    ),
  );
  item.style.setProperty("--depth", Math.min(depth, MOST_BRANCH_INDENTS));
  return item;
}
