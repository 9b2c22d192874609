// One run: what can be done to it, and the connection that feeds its transcript and composer.

import { get, newKey, post, stream } from "./api.js";
import { ending, givenCard, showPrompt } from "./cards.js";
import { ask, show } from "./commands.js";
import { Composer, takenApart } from "./composer.js";
import { button, complain, fill, h, inform, statusMark } from "./dom.js";
import { Pane } from "./pane.js";
import { refreshRuns, titleOf } from "./sidebar.js";
import { forgetAll, keepAttached, keepText, recallMessage } from "./storage.js";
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
    run.files = (await recallMessage(run.id)).files;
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

async function openWithDraft(id, { text, files }) {
  await recallMessage(id); // A second press of the button replaces what the first one left.
  keepText(id, text);
  await keepAttached(id, files);
  location.hash = `#/run/${id}`;
}

class RunView {
  #forkKey = newKey();
  #state = {}; // as the live feed last sent it
  #seq = 0; // of the last recorded event that is shown
  #isFollowing = false;
  #isResuming = false;
  #held = Promise.resolve([]); // messages that came with a resume, or wait with a parked run

  constructor(run, signal, reopen, pane) {
    Object.assign(this, { run, signal, reopen, pane, path: `runs/${run.id}` });
    const actions = {
      pageBefore: (seq) => get(`${this.path}/events?before=${seq}`, signal),
      openPrompt: (round) => this.openPrompt(round),
      forkBefore: (event) => this.fork(event.provenance.seq, event.text),
      pictureAddress: (hash) => `api/${this.path}/pictures/${hash}`,
      goBack: run.takes_input && ((line) => this.press(line)),
    };
    this.transcript = new Transcript(actions, givenCard(run.given));
    this.composer = new Composer(run, {
      post: (body) => this.post(body),
      resume: (body) => this.resume(body),
      command: (line) => this.command(line),
    });
    this.bar = new RunBar(this);
    this.element = h("div.run", this.bar.element, this.transcript.element, this.composer.element);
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
    this.#readHeld();
  }

  /** Readings go in order, and `isOnlyIfAny` spares one where none was left. */
  #readHeld({ isOnlyIfAny = false } = {}) {
    const read = async (before) => {
      if (isOnlyIfAny && !before.length) return before;
      const { queued } = await get(`${this.path}/queued`, this.signal);
      this.composer.showHeld(queued);
      return queued;
    };
    this.#held = this.#held.then((before) => read(before).catch(() => before));
  }

  get isBusy() {
    return this.run.status === "running" && this.#state.is_busy !== false;
  }

  async openPrompt(round) {
    showPrompt(await get(`${this.path}/rounds/${round}`));
  }

  /** Continue with the files as they are saved now. */
  async reload() {
    if (this.run.status === "running") {
      await this.#saveEdits();
      await this.post({ kind: "reload" });
      if (this.isBusy && this.run.takes_input) inform("The run reloads when this turn ends.");
    } else {
      const reloading = this.run.ways.find(({ resume }) => resume.reload);
      await this.resume(reloading?.resume ?? { reload: true });
    }
    this.pane.uncover();
  }

  async post(body) {
    if (this.run.status === "waiting") return this.#wake("post", body);
    await post(`${this.path}/post`, body);
    this.transcript.toEnd();
  }

  async resume(body = {}) {
    if (body.reload) await this.#saveEdits();
    return this.#wake("resume", { ...body, ...this.composer.changes });
  }

  async #saveEdits() {
    await (await import("./editor.js")).saveEdits(this.run.sources);
  }

  async #wake(route, body) {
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
    await openWithDraft(id, await takenApart(this.run.id, text));
  }

  /** Run a built-in command. If the line is for the agent, this gives the fields of its post. */
  async command(line, { key = newKey(), is_button = false } = {}) {
    const path = `${this.path}/command`;
    let reply = await post(path, { key, line, is_button });
    while (reply.question) reply = await post(path, { key, answer: await ask(reply.question) });
    if (reply.send) return reply.send;
    const isReplaced = reply.id !== this.run.id;
    show(line, reply.shown, { isForNextView: isReplaced });
    if (isReplaced) return void (await this.#giveWayTo(reply));
    if (reply.text) await this.composer.putBack(reply.text);
    if (this.run.status === "running") refreshRuns();
    else await this.reopen();
  }

  /** Run a button's command. After a lost reply, a second press finds the same branch. */
  press(line) {
    return this.command(line, { key: `${this.#forkKey}${line}`, is_button: true });
  }

  /** Another run takes this one's place, and so takes over the draft too. */
  async #giveWayTo({ id, text }) {
    const old = this.run.id;
    const back = await takenApart(old, text);
    const draft = await recallMessage(old);
    await openWithDraft(id, {
      text: [back.text, draft.text].filter(Boolean).join("\n"),
      files: [...back.files, ...draft.files],
    });
    await keepAttached(old, []);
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
        if (error.name !== "AbortError") this.#showLost(error);
        await new Promise((wake) => setTimeout(wake, leaving.signal.aborted ? 0 : RECONNECT_MS));
      }
      leaving.abort();
    }
  }

  #showLost(error) {
    this.composer.showLost(`Not connected. ${error.message}`);
    this.transcript.dropDrafts();
    if (this.#state.is_lost) return;
    this.#state = { is_busy: false, is_lost: true };
    this.#draw();
    refreshRuns();
  }

  async #listen(signal) {
    let isFirst = true;
    for await (const events of stream(`${this.path}/live?after=${this.#seq}`, signal)) {
      if (isFirst) {
        this.transcript.dropDrafts();
        this.composer.reset();
        this.#state = {};
        this.#draw();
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
    throw new Error("The panel's server has stopped; the run continues.");
  }

  #apply(event) {
    if (event.is_recorded) this.#seq = event.provenance.seq;
    if (event.is_recorded) this.pane.refreshSoon();
    this.transcript.apply(event);
    if (event.kind === "typed_back") this.composer.putBack(event.text);
    if (event.kind !== "user_input") return;
    this.#readHeld({ isOnlyIfAny: true });
    if (!this.run.title) refreshRuns();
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
    this.#readHeld();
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
    await this.composer.showUnsent(this.run.unsent);
    this.composer.takeIdleFocus();
    this.#draw();
  }

  // Another tab or a terminal may have resumed the run, or cancelled an interrupted one.
  #compare({ runs, conversations }) {
    if (this.isBusy) this.pane.refreshSoon(); // A bar grows while no event comes.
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
    this.element.dataset.status = this.run.status;
    this.bar.draw(this.#state);
  }
}

/** The head of a run: its title, its figures, and the controls that concern all of it. */
class RunBar {
  #title = h("h1", { dir: "auto" });
  #facts = h("small.facts");
  #cancel = button("button", "Cancel run", () =>
    post(`${this.view.path}/cancel`).then(refreshRuns),
  );
  #resume = button("button.primary", "Resume", () => this.view.resume());
  #download = h("a.button", { download: "" }, "Download");
  #fork = button("button", "Fork", () => this.view.fork());
  #permissions = button("button", "Permissions", () => this.#showPermissions());
  #state = {};

  constructor(view) {
    this.view = view;
    this.#download.href = `api/${view.path}/output`;
    this.element = h(
      "header.bar",
      h("div", this.#title, this.#facts),
      h("div.controls.views", this.#quietSwitch(), view.pane.switcher),
      h("div.controls", this.#download, this.#cancel, this.#resume, this.#menu()),
    );
  }

  /** `state` is what the live feed last sent. */
  draw(state) {
    const { run } = this.view;
    const { status, agent, tokens, cost_text, parent, batch, can_resume, ending } = run;
    const { context_tokens, window, permissions } = (this.#state = state);
    const standing = state.is_lost ? "not connected" : status;
    const percent = window && Math.round((100 * context_tokens) / window);
    const hadFocus = document.activeElement === this.#cancel;
    const needsMore = Boolean(ending?.remedy?.budget || run.lost_folder);
    this.#title.textContent = this.#title.title = titleOf(run);
    this.#cancel.hidden = !["queued", "running", "waiting", "interrupted"].includes(status);
    this.#resume.hidden = !can_resume || status === "waiting" || needsMore;
    this.#permissions.hidden = status !== "running" || !permissions;
    this.#download.hidden = !ending?.file;
    this.#fork.hidden = !run.takes_input && ["completed", "failed"].includes(status);
    if (hadFocus && this.#cancel.hidden) this.#resume.focus();
    fill(
      this.#facts,
      statusMark(standing),
      status === "queued" && h("span", "waiting for a worker"),
      h("span", agent),
      run.is_elsewhere && h("span", { title: run.workspace }, `in ${run.workspace}`),
      tokens && h("span", `${tokens.toLocaleString("en")} tokens`),
      cost_text && h("span", cost_text),
      percent && h("span", `${percent}% of the window`),
      parent && h("a.parent", { href: `#/run/${parent}` }, "the run it was forked from"),
      batch && h("a", { href: `#/batch/${batch}` }, "its batch"),
    );
  }

  #showPermissions() {
    const canRevoke = this.#state.permissions.rules?.some(({ source }) => source !== "settings");
    return this.view.press(canRevoke ? "/permissions revoke" : "/permissions");
  }

  #quietSwitch() {
    const key = `quiet/${this.view.run.id}`;
    const box = h("input", { type: "checkbox", checked: sessionStorage.getItem(key) === "true" });
    box.onchange = () => sessionStorage.setItem(key, box.checked);
    return h("label.switch", box, "Quiet rounds");
  }

  #menu() {
    const { path, run, signal } = this.view;
    const exports = Object.entries(FORMATS).map(([format, label]) =>
      h("a", { href: `api/${path}/export/${format}`, download: "" }, label),
    );
    const items = [this.#fork, this.#permissions, h("small", "Export as"), exports];
    const menu = h(
      "details.menu",
      h("summary.button", "More"),
      h("div", items, h("small", "Run ", h("code", run.id))),
    );
    const close = () => {
      if (menu.contains(document.activeElement)) menu.firstChild.focus();
      menu.open = false;
    };
    addEventListener("click", ({ target }) => menu.firstChild === target || close(), { signal });
    return menu;
  }
}
