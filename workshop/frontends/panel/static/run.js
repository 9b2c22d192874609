// One run: what can be done to it, and the connection that feeds its transcript and composer.

import { get, newKey, post, stream } from "./api.js";
import { ending, showPrompt } from "./cards.js";
import { ask, show } from "./commands.js";
import { Composer, takenApart } from "./composer.js";
import { button, complain, facts, h, inform, linkTo, once, redraw, statusMark } from "./dom.js";
import { Pane } from "./pane.js";
import { WAITS, refreshRuns, titleOf } from "./sidebar.js";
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
  location.hash = linkTo("run", id);
}

class RunView {
  #bar = h("header.bar");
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
    this.transcript = new Transcript(actions, run);
    this.composer = new Composer(run, {
      post: (body) => this.post(body),
      resume: (body) => this.resume(body),
      command: (line) => this.command(line),
    });
    this.element = h("div.run", this.#bar, this.transcript.element, this.composer.element);
    const closeMenu = () => {
      const menu = this.#bar.querySelector(".menu[open]");
      if (menu?.contains(document.activeElement)) menu.firstChild.focus();
      menu?.removeAttribute("open");
      return Boolean(menu);
    };
    const onEscape = ({ key, target, isComposing }) => {
      if (key !== "Escape" || isComposing || target.closest("dialog, nav, aside")) return;
      if (!closeMenu()) this.composer.stop();
    };
    const onClick = ({ target }) => target.matches(".menu > summary") || closeMenu();
    addEventListener("keydown", onEscape, { signal });
    addEventListener("click", onClick, { signal });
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
    if (this.run.ending) return this.#wake("post", body);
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
    if (reply.needs_resume) reply = await this.#resumeFor({ key, line });
    while (reply.question) reply = await post(path, { key, answer: await ask(reply.question) });
    if (reply.send) return reply.send;
    const isReplaced = reply.id !== this.run.id;
    show(line, reply.shown, { isForNextView: isReplaced });
    if (isReplaced) return void (await this.#giveWayTo(reply));
    if (reply.text) await this.composer.putBack(reply.text);
    if (this.run.status === "running") refreshRuns();
    else await this.reopen();
  }

  /** Only a live run knows its agent's commands. The view stays, since the line may come back. */
  async #resumeFor(command) {
    this.#isResuming = true;
    try {
      await post(`${this.path}/resume`, this.composer.changes);
      return await post(`${this.path}/command`, { ...command, has_resumed: true });
    } finally {
      this.#isResuming = false;
    }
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
    if (family?.length > 1) this.pane.showBranches();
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
    redraw(this.#bar, barOf(this, this.#state));
  }
}

/** The head of a run: its title, its figures, and the controls that concern all of it. */
function barOf(view, state) {
  const { run, path } = view;
  const { status, tokens, parent, batch, ending } = run;
  const percent = state.window && Math.round((100 * state.context_tokens) / state.window);
  const waitsFor = status === "running" ? WAITS[state.waits_for] : undefined;
  const figures = facts(
    statusMark(state.is_lost ? "not connected" : (waitsFor ?? status)),
    status === "queued" && "waiting for a worker",
    run.agent,
    status === "running" && state.mode && state.mode !== "ask" && state.mode,
    run.is_elsewhere && h("span", { title: run.workspace }, `in ${run.workspace}`),
    tokens && `${tokens.toLocaleString("en")} tokens`,
    run.cost_text,
    percent && `${percent}% of the window`,
    parent && h("a.parent", { href: linkTo("run", parent) }, "the run it was forked from"),
    batch && h("a", { href: linkTo("batch", batch) }, "its batch"),
  );
  const canCancel = ["queued", "running", "waiting", "interrupted"].includes(status);
  const needsMore = status === "waiting" || ending?.remedy?.budget || run.lost_folder;
  return [
    h("div", h("h1", { dir: "auto", title: titleOf(run) }, titleOf(run)), figures),
    h(
      "div.controls.views",
      once("quiet", () => quietSwitch(run)),
      once("tabs", () => view.pane.switcher),
    ),
    h(
      "div.controls",
      ending?.file && h("a.button", { href: `api/${path}/output`, download: "" }, "Download"),
      canCancel && button("button", "Cancel run", () => post(`${path}/cancel`).then(refreshRuns)),
      run.can_resume && !needsMore && button("button.primary", "Resume", () => view.resume()),
      menuOf(view, state),
    ),
  ];
}

function quietSwitch(run) {
  const key = `quiet/${run.id}`;
  const box = h("input", { type: "checkbox", checked: sessionStorage.getItem(key) === "true" });
  box.onchange = () => sessionStorage.setItem(key, box.checked);
  return h("label.switch", box, "Quiet rounds");
}

function menuOf(view, { permissions }) {
  const { run, path } = view;
  const canFork = run.takes_input || !["completed", "failed"].includes(run.status);
  const canRevoke = permissions?.rules?.some(({ source }) => source !== "settings");
  const showRules = () => view.press(canRevoke ? "/permissions revoke" : "/permissions");
  const items = h(
    "div",
    canFork && button("button", "Fork", () => view.fork()),
    run.status === "running" && permissions && button("button", "Permissions", showRules),
    h("small", "Export as"),
    Object.entries(FORMATS).map(([format, label]) =>
      h("a", { href: `api/${path}/export/${format}`, download: "" }, label),
    ),
    h("small", "Run ", h("code", run.id)),
  );
  return h("details.menu", h("summary.button", "More"), items);
}
