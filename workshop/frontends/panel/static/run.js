// One run: its header, and the connection that feeds its transcript and composer.

import { get, post, stream } from "./api.js";
import { filesKey } from "./attachments.js";
import { givenCard } from "./cards.js";
import { chooseFiles } from "./changes.js";
import { Composer, unsentKey } from "./composer.js";
import { button, complain, fill, h, inform } from "./dom.js";
import { ending } from "./ending.js";
import { forgetAll, keep, keepFiles, recall, recallFiles } from "./kept.js";
import { Pane } from "./pane.js";
import { choosePermission } from "./permissions.js";
import { showPrompt } from "./prompt.js";
import { refreshRuns, titleOf } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const RECONNECT_MS = 1000;
const FORMATS = { md: "Markdown", html: "Web page", jsonl: "Recording", trace: "Trace" };

/** The run is read again after a resume or a reload, while the pane beside it stays as it is. */
export async function runView(id, signal, reopenAll, seq) {
  const pane = new Pane(signal);
  const bench = h("div.bench", h("div"), pane.element);
  let leaving = new AbortController();

  async function open() {
    leaving.abort();
    const own = AbortSignal.any([signal, (leaving = new AbortController()).signal]);
    const run = await get(`runs/${encodeURIComponent(id)}`, own);
    const page = await get(`runs/${run.id}/events`, own);
    run.files = await recallFiles(filesKey(run.id));
    own.throwIfAborted();
    const view = new RunView(run, own, reopen, pane);
    const hadFocus = !pane.element.contains(document.activeElement);
    bench.firstChild.replaceWith(view.element);
    view.open(page);
    pane.attach(view);
    if (hadFocus) view.element.querySelector("[data-focus]").focus({ preventScroll: true });
  }

  async function reopen() {
    refreshRuns();
    await open().catch((error) => error.name === "AbortError" || reopenAll());
  }

  await open();
  if (seq) bench.onshown = () => pane.view.transcript.reveal(seq).catch(complain);
  return bench;
}

class RunView {
  #title = h("h1", { dir: "auto" });
  #facts = h("small.facts");
  #cancel = button("button", "Cancel run", () => post(`${this.path}/cancel`).then(refreshRuns));
  #resume = button("button.primary", "Resume", () => this.resume());
  #download = h("a.button", { download: "" }, "Download");
  #fork = button("button", "Fork", () => this.fork());
  #permissions = button("button", "Permissions", () => this.#revoke());
  #forkKey = crypto.randomUUID();
  #state = {}; // as the live feed last sent it
  #seq = 0; // of the last recorded event that is shown
  #isFollowing = false;
  #isResuming = false;

  constructor(run, signal, reopen, pane) {
    Object.assign(this, { run, signal, reopen, pane, path: `runs/${run.id}` });
    const actions = {
      pageBefore: (seq) => get(`${this.path}/events?before=${seq}`, signal),
      openPrompt: (round) => this.openPrompt(round),
      forkBefore: (event) => this.fork(event.provenance.seq, event.text),
      pictureAddress: (hash) => `api/${this.path}/pictures/${hash}`,
      undo: run.takes_input && ((choice) => this.undo(choice)),
    };
    this.transcript = new Transcript(actions, givenCard(run.given));
    this.#download.href = `api/${this.path}/output`;
    this.composer = new Composer(run, {
      post: (body) => this.post(body),
      resume: (body) => this.resume(body),
    });
    const buttons = [this.#download, this.#cancel, this.#resume];
    const header = h(
      "header.bar",
      h("div", this.#title, this.#facts),
      h("div.controls.views", this.#quietSwitch(), pane.switcher),
      h("div.controls", buttons, this.#menu()),
    );
    this.element = h("div.run", header, this.transcript.element, this.composer.element);
    const onEscape = ({ key, target, isComposing }) => {
      if (key !== "Escape" || isComposing || target.closest("dialog, nav, aside")) return;
      const menu = this.element.querySelector(".menu[open]");
      if (!menu) return this.composer.stop();
      menu.open = false;
      menu.firstChild.focus();
    };
    addEventListener("keydown", onEscape, { signal });
    addEventListener("runs", ({ detail }) => this.#compare(detail), { signal });
  }

  open(page) {
    this.transcript.prepend(page);
    this.#seq = page.events.at(-1)?.provenance.seq ?? 0;
    this.#draw();
    if (this.run.ending) this.#showEnding().catch(complain);
    else this.#follow();
    this.composer.recover(this.signal).catch(complain);
  }

  get isBusy() {
    return this.run.status === "running" && this.#state.is_busy !== false;
  }

  async openPrompt(round) {
    showPrompt(await get(`${this.path}/rounds/${round}`));
  }

  /** Go on with the files as they are saved now. */
  async reload() {
    if (this.run.status === "running") {
      await this.post({ kind: "reload" });
      if (this.isBusy && this.run.takes_input) inform("The run reloads when this turn ends.");
    } else {
      const mending = this.run.ways.find(({ resume }) => resume.reload);
      await this.resume(mending?.resume ?? { reload: true });
    }
    this.pane.uncover();
  }

  async post(body) {
    if (this.run.status === "waiting") return this.#setGoing("post", body);
    await post(`${this.path}/post`, body);
    this.transcript.toEnd();
  }

  resume(body = {}) {
    return this.#setGoing("resume", { ...body, ...this.composer.changes });
  }

  async #setGoing(route, body) {
    this.#isResuming = true;
    try {
      await post(`${this.path}/${route}`, body);
    } finally {
      this.#isResuming = false;
    }
    forgetAll(`models/${this.run.id}`);
    if (!this.signal.aborted) await this.reopen(); // a resume may set some of the history aside
  }

  async fork(before = null, text = "") {
    const { id } = await post(`${this.path}/fork`, { key: `${this.#forkKey}/${before}`, before });
    keep(unsentKey(id), text);
    location.hash = `#/run/${id}`;
  }

  /** A fork from before a message takes this run's place, and so takes over the draft too. */
  async undo({ retry, turn = 0 }) {
    const plan = await get(`${this.path}/undo?turn=${turn}`);
    const choice = await chooseFiles(plan, "Restore the files too?", "Keep the files");
    if (!choice) return;
    const key = `${this.#forkKey}/undo/${retry}/${turn}`;
    const { id, text, news } = await post(`${this.path}/undo`, { key, retry, turn, ...choice });
    inform(plan.problem ?? news, { isForNextView: true });
    keep(unsentKey(id), [text, recall(unsentKey(this.run.id))].filter(Boolean).join("\n"));
    await keepFiles(filesKey(id), await recallFiles(filesKey(this.run.id)));
    await keepFiles(filesKey(this.run.id), []);
    location.hash = `#/run/${id}`;
  }

  async #revoke() {
    const text = await choosePermission(this.#state.permissions);
    if (!text) return;
    await post(`${this.path}/post`, { kind: "revoke", text });
    inform(`Revoked ${text}`);
  }

  async #follow() {
    this.#isFollowing = true;
    while (this.#isFollowing && !this.signal.aborted) {
      // A browser has six connections to a server, so a tab that nobody sees gives its own back.
      const leaving = new AbortController();
      const options = { signal: AbortSignal.any([this.signal, leaving.signal]) };
      if (document.hidden) {
        await new Promise((wake) => document.addEventListener("visibilitychange", wake, options));
        leaving.abort();
        continue;
      }
      document.addEventListener("visibilitychange", () => leaving.abort(), options);
      try {
        await this.#listen(options.signal);
      } catch (error) {
        if (error.name !== "AbortError") this.composer.reset(`Not connected. ${error.message}`);
        await new Promise((wake) => setTimeout(wake, leaving.signal.aborted ? 0 : RECONNECT_MS));
      }
      leaving.abort();
    }
  }

  async #listen(signal) {
    let isFirst = true;
    for await (const events of stream(`${this.path}/live?after=${this.#seq}`, signal)) {
      if (isFirst) {
        this.transcript.dropDrafts();
        this.composer.reset();
        isFirst = false;
      }
      for (const event of events) {
        if (event.kind === "lost") throw new Error(event.message);
        if (event.kind === "reloaded") return this.#readAgain();
        if (event.kind === "run_finished" && event.status !== "running") return this.#end();
        if (event.kind === "state") this.#showState(event);
        else if (event.kind !== "run_finished") this.#apply(event);
      }
    }
    throw new Error("The panel's server has stopped; the run goes on.");
  }

  #apply(event) {
    if (event.is_recorded) this.#seq = event.provenance.seq;
    if (event.is_recorded) this.pane.refreshSoon();
    this.transcript.apply(event);
    if (event.kind === "typed_back") this.composer.putBack(event.text);
    if (event.kind === "user_input" && !this.run.title) refreshRuns();
  }

  #showState(state) {
    if (state.is_busy !== this.#state.is_busy) this.pane.refreshSoon();
    this.#state = state;
    this.run.tokens = state.total_tokens || this.run.tokens;
    this.run.cost_text = state.cost_text || this.run.cost_text;
    if (this.run.status === "queued") this.run.status = "running"; // A worker has taken it.
    this.composer.show(state);
    this.#draw();
  }

  // A reload records the whole history anew.
  #readAgain() {
    this.#isFollowing = false;
    return this.reopen();
  }

  async #end() {
    Object.assign(this.run, await get(this.path, this.signal));
    this.#isFollowing = false;
    if (!this.run.ending) return this.reopen();
    this.transcript.dropDrafts();
    this.composer.reset();
    this.#draw();
    refreshRuns();
    this.pane.refreshSoon();
    await this.#showEnding();
  }

  async #showEnding() {
    const card = ending(this.run, {
      resume: (choices) => this.resume(choices),
      edit: (place) => this.pane.open("source", place),
    });
    this.transcript.append(card);
    Object.assign(this.run, await get(`${this.path}/resume`, this.signal));
    card.querySelector(".reuse").textContent = this.run.reuse;
    this.composer.showUnsent(this.run.unsent);
    this.#draw();
  }

  // Another tab or a terminal may have resumed the run, or cancelled an interrupted one.
  #compare({ runs, conversations }) {
    const family = conversations.find((ids) => ids.includes(this.run.id));
    if (family?.length > 1) this.pane.showBranches(true);
    const listed = runs.find(({ id }) => id === this.run.id);
    if (!listed || this.#isResuming || listed.updated < this.run.updated) return;
    const isChanged = listed.status !== this.run.status || listed.updated !== this.run.updated;
    if (isChanged && !this.#isFollowing && this.run.ending) return this.reopen();
    if (listed.title === this.run.title) return;
    this.run.title = listed.title;
    this.#draw();
  }

  #draw() {
    const { status, agent, tokens, cost_text, parent, batch, can_resume, ending } = this.run;
    const { context_tokens, window } = this.#state;
    const percent = window && Math.round((100 * context_tokens) / window);
    this.#title.textContent = this.#title.title = titleOf(this.run);
    const hadFocus = document.activeElement === this.#cancel;
    this.#cancel.hidden = !["queued", "running", "waiting", "interrupted"].includes(status);
    const needsMore = Boolean(ending?.remedy?.budget || this.run.lost_folder);
    this.#resume.hidden = !can_resume || status === "waiting" || needsMore;
    this.#permissions.hidden = status !== "running" || !this.#state.permissions;
    this.#download.hidden = !ending?.file;
    this.#fork.hidden = !this.run.takes_input && ["completed", "failed"].includes(status);
    if (hadFocus && this.#cancel.hidden) this.#resume.focus();
    this.element.dataset.status = status;
    fill(
      this.#facts,
      h("span.status", { "data-status": status }, status),
      status === "queued" && h("span", "waiting for a worker"),
      h("span", agent),
      tokens && h("span", `${tokens.toLocaleString("en")} tokens`),
      cost_text && h("span", cost_text),
      percent && h("span", `${percent}% of the window`),
      parent && h("a", { href: `#/run/${parent}` }, "the run it was forked from"),
      batch && h("a", { href: `#/batch/${batch}` }, "its batch"),
    );
  }

  #quietSwitch() {
    const onchange = ({ target }) => this.element.classList.toggle("shows-quiet", target.checked);
    return h("label.switch", h("input", { type: "checkbox", onchange }), "Quiet rounds");
  }

  #menu() {
    const exports = Object.entries(FORMATS).map(([format, label]) =>
      h("a", { href: `api/${this.path}/export/${format}`, download: "" }, label),
    );
    const menu = h(
      "details.menu",
      h("summary.button", "More"),
      h(
        "div",
        this.#fork,
        this.#permissions,
        h("small", "Export as"),
        exports,
        h("small", "Run ", h("code", this.run.id)),
      ),
    );
    const close = () => void (menu.open = false);
    addEventListener("click", ({ target }) => menu.firstChild === target || close(), {
      signal: this.signal,
    });
    return menu;
  }
}
