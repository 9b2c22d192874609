// The pane beside a run. It outlives each reopening of the run, so an edit keeps its place.

import { get } from "./api.js";
import { changedFile } from "./commands.js";
import {
  button,
  complain,
  facts,
  fill,
  fragment,
  h,
  linkTo,
  numberedLines,
  once,
  pager,
  redraw,
  statusMark,
} from "./dom.js";
import { age } from "./sidebar.js";

// Each tab has a label, and a function of (pane, signal, place) that gives an element. That has
// `refresh()`, for when the run has moved on, and may have `onshown()`.
const TABS = {
  timeline: ["Timeline", timelineTab],
  source: ["Code", async (...given) => (await import("./editor.js")).sourceTab(...given)],
  changes: ["Changes", changesTab],
  branches: ["Branches", branchesTab],
};
const REFRESH_MS = 700;
const MOST_INDENTS = 6;
const MOST_UNFOLDED = 5;
const BUSY = { disabled: true, title: "A turn is under way; stop it first" };

export class Pane {
  element = h("aside.pane", { hidden: true });
  switcher = h("div.tabs", { role: "group", "aria-label": "Beside the run" });
  view; // the RunView that is shown now
  #hasBranches = false;
  #tab = null;
  #content;
  #leaving = new AbortController();
  #timer;

  constructor(signal) {
    this.signal = signal;
  }

  get #tabs() {
    const { sources, takes_input } = this.view.run;
    const has = { source: sources.length, changes: takes_input, branches: this.#hasBranches };
    return Object.keys(TABS).filter((tab) => has[tab] ?? true);
  }

  /** The pane that was open stays so after a reload, and in the next run that has it. */
  attach(view) {
    const isFirst = !this.view;
    const family = sessionStorage.getItem("branches") ?? ""; // as that tab last drew it
    this.view = view;
    this.#hasBranches ||= Boolean(view.run.parent) || family.includes(view.run.id);
    this.#drawSwitcher();
    if (!isFirst) return this.refreshSoon();
    const tab = sessionStorage.getItem("pane");
    const hasRoom = matchMedia("(min-width: 64.01rem)").matches;
    if (hasRoom && this.#tabs.includes(tab)) this.open(tab, { isQuiet: true });
  }

  showBranches() {
    this.#hasBranches = true;
    this.#drawSwitcher();
  }

  /** A `tab` of null closes the pane. */
  async open(tab, place) {
    this.#leaving.abort();
    this.#leaving = new AbortController();
    const signal = AbortSignal.any([this.signal, this.#leaving.signal]);
    sessionStorage.setItem("pane", (this.#tab = tab));
    this.element.hidden = !tab;
    this.#drawSwitcher();
    fill(this.element, (this.#content = null));
    if (!tab) return;
    const [, draw] = TABS[tab];
    const content = await draw(this, signal, place).catch((error) => {
      const again = button("button", "Try again", () => this.open(tab, place));
      return h("div.empty", h("p.fault", error.message), again);
    });
    if (signal.aborted) return;
    fill(this.element, (this.#content = content));
    content.onshown?.();
  }

  /** On a narrow screen the pane covers the run. */
  uncover() {
    if (!this.view.transcript.element.checkVisibility()) this.open(null);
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

  #drawSwitcher() {
    const toggle = (selector, label, tab) => {
      const traits = { key: tab, "aria-pressed": tab === this.#tab };
      return button(selector, label, () => this.open(tab === this.#tab ? null : tab), traits);
    };
    const tabs = this.#tabs.map((tab) => toggle("button", TABS[tab][0], tab));
    redraw(this.switcher, toggle("button.back", "Run", null), tabs);
  }
}

/** Sections, tasks, rounds and tools as bars. The server scales them (panel/timeline.py). */
async function timelineTab(pane, signal) {
  const element = h("div.timeline", { refresh });
  let wanted = 0; // The last page follows the run.
  let opened = null;
  let page;

  async function refresh() {
    page = await get(`${pane.view.path}/timeline?page=${wanted}`, signal);
    draw();
  }

  function draw() {
    const { time, tokens, cost } = page.total;
    const none = h("div.empty", h("p", "Nothing has happened in this run yet."));
    element.classList.toggle("has-cost", Boolean(cost));
    redraw(
      element,
      h("header", h("h2", "Timeline"), facts(time, tokens && `${tokens} tokens`, cost)),
      h("div.chart", page.bars.length ? [axis(page.ticks), page.bars.map(row)] : none),
      pager(page, (to) => ((wanted = to < page.pages ? to : 0), refresh())),
    );
  }

  function row(bar) {
    const extent = `left: min(${100 * bar.left}%, 100% - 3px); width: ${100 * bar.width}%`;
    const name = [h("b", bar.label), h("small", { dir: "auto" }, bar.detail)];
    const ontoggle = ({ target }) => {
      if (!target.isConnected) return; // `redraw` had no use for it.
      if (target.open || opened === bar.seq) opened = target.open ? bar.seq : null;
      draw();
    };
    const traits = { key: bar.seq, "data-kind": bar.kind, "data-state": bar.state };
    return h(
      "details.span",
      { ...traits, name: "span", open: bar.seq === opened, ontoggle },
      h(
        "summary",
        h("span.name", indented(bar.depth), name),
        h("span.track", h("i", { style: extent })),
        ["time", "tokens", "cost"].map((kind) => h(`small.${kind}`, bar[kind])),
      ),
      bar.seq === opened && about(bar, page.places[bar.place], pane),
    );
  }

  await refresh();
  return element;
}

const indented = (depth) => ({ style: `--depth: ${Math.min(depth, MOST_INDENTS)}` });

function axis(ticks) {
  const labels = ticks.map((tick) => h("small", tick));
  const heads = ["Time", "Tokens", "Cost"].map((head) => h(`small.${head.toLowerCase()}`, head));
  return h("div.axis", h("span"), h("span.scale", labels), heads);
}

function about(bar, source, pane) {
  const figures = [bar.state, bar.detail, bar.usage, bar.cost, bar.time].filter(Boolean);
  const edit = () => pane.open("source", { ...source, isEditing: true });
  const prompt = bar.kind === "tool" ? "Prompt that asked for it" : "Prompt";
  return h(
    "div.about",
    h("small", { dir: "auto" }, figures.join(" · ")),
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
  const element = h("div.changes", { refresh });
  let wanted = 0; // The last turn follows the run.

  async function refresh() {
    const found = await get(`${pane.view.path}/changes?turn=${wanted}`, signal);
    const { turns, turn, later_turns, changes, can_unrestore } = found;
    const options = turns.map(({ turn, text }) => new Option(`${turn}. ${text}`, turn));
    const onchange = ({ target }) => ((wanted = target.value), refresh().catch(complain));
    const menu = () => h("select", { value: turn, onchange, "aria-label": "Turn" }, options);
    const command = (label, line) => {
      const press = () => pane.view.press(line).then(() => pane.refreshSoon());
      return button("button", label, press, { key: line, ...(pane.view.isBusy && BUSY) });
    };
    const file = (change) =>
      once(JSON.stringify(change), () => changedFile(change, changes.length <= MOST_UNFOLDED));
    const none = turn ? "This turn changed no file." : "No turn has changed a file yet.";
    const controls = h(
      "div.controls",
      can_unrestore && command("Take back the restore", "/unrestore"),
      turn && command(later_turns ? "Undo from this turn on" : "Undo this turn", `/fork ${turn}`),
    );
    redraw(
      element,
      h("header", h("h2", "Changes"), turn && once(JSON.stringify(turns), menu), controls),
      h("div.listed", changes.length ? changes.map(file) : h("div.empty", h("p", none))),
    );
  }

  await refresh();
  return element;
}

/** A run and its forks, as the branches of one conversation. */
async function branchesTab(pane, signal) {
  const list = h("ul.listed.branches");

  async function refresh() {
    const { branches } = await get(`${pane.view.path}/branches`, signal);
    sessionStorage.setItem("branches", branches.map(({ id }) => id).join());
    redraw(list, branches.map(row));
  }

  function row({ id, depth, parting, message, reply_html, error, status, updated }) {
    const reply = fragment(reply_html).textContent.trim();
    const tile = h(
      "a.tile",
      { href: linkTo("run", id), "aria-current": id === pane.view.run.id },
      facts(parting, statusMark(status), h("time", age(updated))),
      message && h("b", { dir: "auto" }, message),
      reply && h("p", { dir: "auto" }, reply),
      error && h("p.fault", { dir: "auto" }, error),
    );
    return h(depth ? "li.forked" : "li", { key: id, ...indented(depth) }, tile);
  }

  await refresh();
  const onshown = () =>
    list.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  return h("div", { refresh, onshown }, h("header", h("h2", "Branches")), list);
}
