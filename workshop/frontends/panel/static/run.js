// One run: its header, and the connection that feeds its transcript and composer.

import { get, post, stream } from "./api.js";
import { filesKey } from "./attachments.js";
import { givenCard } from "./cards.js";
import { Composer, unsentKey } from "./composer.js";
import { button, complain, fill, h } from "./dom.js";
import { ending } from "./ending.js";
import { forgetAll, keep, keepFiles, recall, recallFiles } from "./kept.js";
import { showPrompt } from "./prompt.js";
import { refreshRuns, titleOf } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const RECONNECT_MS = 1000;
const FORMATS = { md: "Markdown", html: "Web page", jsonl: "Recording", trace: "Trace" };

export async function runView(id, signal, reopen, seq) {
  const run = await get(`runs/${encodeURIComponent(id)}`, signal);
  const page = await get(`runs/${run.id}/events`, signal);
  run.files = await recallFiles(filesKey(run.id));
  const view = new RunView(run, signal, reopen);
  view.open(page);
  if (seq) view.element.onshown = () => view.transcript.reveal(seq).catch(complain);
  return view.element;
}

class RunView {
  #title = h("h1", { dir: "auto" });
  #facts = h("small.facts");
  #cancel = button("button", "Cancel run", () => post(`${this.path}/cancel`).then(refreshRuns));
  #resume = button("button.primary", "Resume", () => this.resume());
  #download = h("a.button", { download: "" }, "Download");
  #fork = button("button", "Fork", () => this.fork());
  #forkKey = crypto.randomUUID();
  #state = {}; // as the live feed last sent it
  #seq = 0; // of the last recorded event that is shown
  #isFollowing = false;
  #isResuming = false;

  constructor(run, signal, reopen) {
    Object.assign(this, { run, signal, reopen, path: `runs/${run.id}` });
    const actions = {
      pageBefore: (seq) => get(`${this.path}/events?before=${seq}`, signal),
      openPrompt: async (round) => showPrompt(await get(`${this.path}/rounds/${round}`, signal)),
      forkBefore: (event) => this.fork(event.provenance.seq, event.text),
      pictureAddress: (hash) => `api/${this.path}/pictures/${hash}`,
      undo: run.takes_input && ((choice) => this.#undo(choice)),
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
      h("div.controls", this.#quietSwitch(), buttons, this.#menu()),
    );
    this.element = h("div.run", header, this.transcript.element, this.composer.element);
    const onEscape = ({ key, target, isComposing }) => {
      if (key !== "Escape" || isComposing || target.closest("dialog, nav")) return;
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

  // The fork takes this run's place, so it takes over the draft too.
  async #undo({ retry }) {
    const key = `${this.#forkKey}/undo/${retry}`;
    const { id, text } = await post(`${this.path}/undo`, { key, retry });
    keep(unsentKey(id), [text, recall(unsentKey(this.run.id))].filter(Boolean).join("\n"));
    await keepFiles(filesKey(id), await recallFiles(filesKey(this.run.id)));
    await keepFiles(filesKey(this.run.id), []);
    location.hash = `#/run/${id}`;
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
    this.transcript.apply(event);
    if (event.kind === "typed_back") this.composer.putBack(event.text);
    if (event.kind === "user_input" && !this.run.title) refreshRuns();
  }

  #showState(state) {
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
    await this.#showEnding();
  }

  async #showEnding() {
    this.transcript.append(ending(this.run, (choices) => this.resume(choices)));
    Object.assign(this.run, await get(`${this.path}/resume`, this.signal));
    this.composer.showUnsent(this.run.unsent);
    this.#draw();
  }

  // Another tab or a terminal may have resumed the run, or cancelled an interrupted one.
  #compare(runs) {
    const listed = runs.find(({ id }) => id === this.run.id);
    if (!listed || this.#isResuming || listed.updated < this.run.updated) return;
    const isChanged = listed.status !== this.run.status || listed.updated !== this.run.updated;
    if (isChanged && !this.#isFollowing && this.run.ending) return this.reopen();
    if (listed.title === this.run.title) return;
    this.run.title = listed.title;
    this.#draw();
  }

  #draw() {
    const { status, agent, tokens, cost_text, parent, can_resume, ending } = this.run;
    const { context_tokens, window } = this.#state;
    const percent = window && Math.round((100 * context_tokens) / window);
    this.#title.textContent = this.#title.title = titleOf(this.run);
    const hadFocus = document.activeElement === this.#cancel;
    this.#cancel.hidden = !["queued", "running", "waiting", "interrupted"].includes(status);
    this.#resume.hidden = !can_resume || status === "waiting" || Boolean(ending?.remedy?.budget);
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
