// The foot of a run: what it waits for, and the box to answer in.

import { post } from "./api.js";
import { approvalCard, questionCard } from "./asking.js";
import { completions } from "./commands.js";
import { action, button, complain, fileButton, fill, h, inform, once, redraw } from "./dom.js";
import { modelMenu } from "./fields.js";
import {
  keep,
  keepAttached,
  keepText,
  kept,
  recall,
  sendOnce,
  stranded,
  unsentText,
} from "./storage.js";

// This stands in until the live feed sends the run's state (panel/feed.py).
const UNKNOWN_STATE = { is_busy: true, steering: [], queued: [], commands: {}, speakers: [] };

// This tells one message from another, without the room that its files would take.
const markOf = (message) => `${message.length} ${message.slice(0, 500)}`;

const waitingRow = (how, { typed, names }) =>
  h("li", h("b", how), typed, names.map((name) => h("span.chip", name)));

export class Composer {
  #box = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message", "data-focus": "" });
  #attachments;
  #asking = h("div");
  #waiting = h("ul.waiting");
  #completions = h("ul.completions", { "aria-label": "Commands" });
  #doing = h("small.doing", { role: "status" });
  #stop = button("button", "Stop", () => this.#stopTurn());
  #queue = button("button", "Queue", () => this.#send("queue"));
  #submit = h("button.primary");
  #rebinding = h("div.rebinding");
  #form;
  #roles;
  #state = UNKNOWN_STATE;
  #held = []; // messages that the run will get, and that its live state does not list
  #returning = null; // the message that is on its way back to the box

  /** `actions` has post(body), command(line), and resume(body) for a run that is not live. */
  constructor(run, actions) {
    this.run = run;
    this.actions = actions;
    this.#attachments = new Attachments(this.#box, run);
    this.model = modelMenu({ "aria-label": "Model", onpick: (model) => this.#pick(model) });
    const picked = !this.#isLive && !this.#isParked && recall(`models/${run.id}`);
    this.model.choose(picked || run.model);
    this.#roles = Object.entries(run.roles).map(([label, model]) => {
      const menu = modelMenu({});
      menu.choose(model);
      return [label, kept(`models/${run.id}/${label}`, menu)];
    });
    this.#rebinding.append(...this.#roles.map((parts) => h("label", ...parts)));
    this.#queue.title = "Hold it until the agent next asks";
    const buttons = [this.#attachments.button, this.#stop, this.#queue, this.#submit];
    this.#form = h(
      "form",
      { onsubmit: action(() => this.#send("message")) },
      this.#completions,
      this.#attachments.list,
      this.#box,
      this.#rebinding,
      h("div.controls", this.model, this.#doing, buttons),
    );
    this.element = h("footer.column", this.#asking, this.#waiting, this.#form);
    this.#box.value = unsentText(run.id);
    this.#box.oninput = () => this.#write(this.#box.value);
    this.#box.onkeydown = (event) => {
      const first = this.#completions.querySelector("button");
      if (event.key === "Tab" && !event.shiftKey && first) {
        event.preventDefault();
        first.click();
      }
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send(event.altKey ? "queue" : "message").catch(complain);
    };
    this.reset();
  }

  get #isLive() {
    return this.run.status === "running";
  }

  /** Whether the run waits without a process. A post gives it one. */
  get #isParked() {
    return this.run.status === "waiting";
  }

  /** The models that a resume is to change. */
  get changes() {
    const chosen = this.model.value;
    const roles = this.#roles.map(([label, menu]) => [label, menu.value]);
    return {
      model: chosen && chosen !== this.run.model ? chosen : null,
      roles: Object.fromEntries(roles.filter(([label, model]) => model !== this.run.roles[label])),
    };
  }

  /** Forget the live state. `status` is shown until the run tells of its own. */
  reset(status = "") {
    this.show({ ...UNKNOWN_STATE, ...this.run.asking, status });
  }

  /** The feed has broken off, so nothing is known to be under way. */
  showLost(why) {
    const { steering, queued } = this.#state;
    this.show({ ...UNKNOWN_STATE, steering, queued, is_busy: false, is_waiting: true, status: why });
  }

  showHeld(messages) {
    this.#held = messages;
    this.#draw();
  }

  /** The box may have been hidden when the view opened. */
  takeIdleFocus() {
    if (document.activeElement.matches("body, main")) this.#box.focus({ preventScroll: true });
  }

  stop() {
    if (!this.#stop.hidden) this.#stop.click();
  }

  /** Show the state that the server sent. */
  show(state) {
    const { model, approval, question } = state;
    const hadFocus = this.#asking.contains(document.activeElement);
    const card = (name, make, asked) =>
      once(name, () => make(asked, this.actions.post, this.run.id));
    redraw(
      this.#asking,
      approval && card(`approval/${approval.approval}`, approvalCard, approval),
      question && card(`question/${question.question}`, questionCard, question),
    );
    if (hadFocus) this.takeIdleFocus();
    if (model && model !== this.#state.model) this.model.choose((this.run.model = model));
    this.#state = state;
    this.#draw();
  }

  #draw() {
    const state = this.#state;
    const isWorking = this.#isLive && !state.is_waiting;
    const work = state.speakers.length ? `Thinking: ${state.speakers.join(", ")}` : "Working…";
    const wanted = (state.approval && "approval") || (state.question && "answer");
    const doing = wanted ? `Waiting for your ${wanted}` : isWorking ? work : "";
    const canResume = this.#isParked || this.run.can_resume;
    const isMute = !this.#isLive && !(this.run.takes_input && canResume);
    fill(
      this.#waiting,
      state.steering.map((message) => waitingRow("steering", message)),
      [...this.#held, ...state.queued].map((message) => waitingRow("queued", message)),
    );
    this.#submit.hidden = this.#attachments.button.hidden = isMute;
    this.#box.hidden = isMute && !this.#box.value; // what was never taken can still be copied
    this.element.hidden = this.#box.hidden && !this.run.can_resume && !wanted;
    this.#form.hidden = this.#box.hidden && this.#isParked;
    const takesPosts = this.#isLive || this.#isParked;
    this.model.hidden = !(takesPosts ? this.run.can_switch_model : this.run.can_resume);
    this.#rebinding.hidden = this.#isLive || this.#isParked || !this.#roles.length;
    this.#stop.hidden = !(this.#isLive && state.is_busy);
    this.#queue.hidden = !isWorking || !this.run.takes_input;
    this.#submit.textContent = isWorking ? "Steer" : "Send";
    this.#box.placeholder = isWorking
      ? "Steer the turn"
      : this.#isLive || this.#isParked
        ? "Message, or / for commands"
        : "Resume with a message";
    this.#doing.textContent = state.status || doing;
  }

  async #send(kind) {
    const text = this.#box.value;
    if (!text.trim() && !this.#attachments.files.length) return;
    let files = [];
    this.#write("");
    this.#box.focus();
    try {
      const fields = text.startsWith("/") ? await this.actions.command(text) : {};
      if (!fields) return;
      files = this.#attachments.take();
      const returned = recall(`returned/${this.run.id}`);
      await sendOnce(this.run.id, { text, files }, async (key) => {
        const message = { key, text: withBlocks(text, files), uploads: await uploadsOf(files) };
        const body = { kind, ...message, ...fields, text: withBlocks(fields.text ?? text, files) };
        const takesPosts = this.#isLive || this.#isParked || fields.kind;
        await (takesPosts ? this.actions.post(body) : this.actions.resume(message));
      });
      // The same words may come back once more.
      if (returned === recall(`returned/${this.run.id}`)) keep(`returned/${this.run.id}`, null);
    } catch (error) {
      this.#restore({ text, files });
      throw error;
    }
  }

  /** Put back in the box what a reload has cut off on its way to the run. */
  async recover(signal) {
    for await (const message of stranded(this.run.id, signal)) {
      this.#restore(message);
      inform("The page closed before your message was sent, so it is back in the box.");
    }
  }

  #stopTurn() {
    const why = `${this.run.agent} takes no messages, so a stop will end the run. Stop it?`;
    if (!this.run.takes_input && !confirm(why)) return;
    this.#box.focus();
    return this.actions.post({ kind: "stop" });
  }

  #pick(text) {
    if (!this.#isLive && !this.#isParked) return keep(`models/${this.run.id}`, text); // for a resume
    this.actions.post({ kind: "model", text }).catch((error) => {
      this.model.choose(this.run.model);
      complain(error);
    });
  }

  /** The run has handed back a message that it never took. */
  putBack(message) {
    return (this.#returning = takenApart(this.run.id, message).then((parts) => {
      keep(`returned/${this.run.id}`, markOf(message));
      this.#restore(parts);
    }));
  }

  /** The run has stopped, perhaps while this page was away and could not take `unsent` back. */
  async showUnsent(unsent) {
    await this.#returning;
    if (unsent && markOf(unsent) !== recall(`returned/${this.run.id}`)) await this.putBack(unsent);
    const firstLine = this.#box.value.split("\n")[0];
    const isInBox = (firstLine || this.#attachments.files.length) && unsent.startsWith(firstLine);
    this.reset(unsent && isInBox ? "The agent never got this" : "");
  }

  #restore({ text, files }) {
    this.#write([text, this.#box.value].filter(Boolean).join("\n"));
    this.#attachments.putBack(files);
    this.#draw();
  }

  #write(text) {
    if (this.#box.value !== text) this.#box.value = text;
    keepText(this.run.id, text);
    const commands = { ...this.run.commands, ...this.#state.commands };
    const take = (name) => (this.#write(`/${name} `), this.#box.focus());
    fill(this.#completions, completions(text, commands, take));
  }
}

const mebibytes = (bytes) => `${Number((bytes / 2 ** 20).toFixed(2))} MiB`;

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`Can't read ${file.name}; attach it again.`));
    reader.readAsDataURL(file);
  });

export const uploadsOf = (files) =>
  Promise.all(
    files
      .filter((file) => !file.block)
      .map(async (file) => ({ name: file.name, data: await base64(file) })),
  );

/** Gives the text with those of the files that are already in a message's form. */
const withBlocks = (text, files) =>
  [text, ...files.map((file) => file.block)].filter(Boolean).join("\n\n");

/** Splits a message that comes back from a run into what was typed and its files. */
export async function takenApart(run, message) {
  const whole = { text: message, files: [] }; // If the server is gone, nothing is lost either.
  if (!/^(<file\d* name="|\[image )/m.test(message)) return whole;

  async function fileOf({ name, hash, block }) {
    if (block) return { name, block, size: block.length };
    const response = await fetch(`api/runs/${run}/pictures/${hash}`);
    if (response.ok) return new File([await response.blob()], name);
    complain(new Error(`${name} was not kept; attach it again.`));
    return [];
  }

  try {
    const { typed, attached } = await post("attachments", { text: message });
    return { text: typed, files: (await Promise.all(attached.map(fileOf))).flat() };
  } catch {
    return whole;
  }
}

/**
 * The files that are to go with the next message: picked, pasted or dropped.
 * Each is a File, or else a text file that a run has handed back: {name, block, size}.
 */
class Attachments {
  list = h("ul.attached", { "aria-label": "Attached" });
  button = fileButton("button.plain", "Attach", (files) => this.add(files), true);
  files = [];

  /** `box` is the message's, which takes pastes and drops. `run.files` were attached before. */
  constructor(box, run) {
    Object.assign(this, { box, run });
    this.#draw(run.files);
    box.onpaste = box.ondrop = (event) => {
      const { files, types } = event.clipboardData ?? event.dataTransfer;
      // Office programs put a picture of the selection on the clipboard, beside its text.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.add(files);
    };
  }

  add(files) {
    const all = [...this.files, ...files];
    const total = all.reduce((sum, file) => sum + file.size, 0);
    if (total <= this.run.upload_bytes) return this.#show(all);
    const why =
      `That makes ${mebibytes(total)} of files, and a message can carry ` +
      `${mebibytes(this.run.upload_bytes)}. Attach less, or raise text_bytes under [limits].`;
    complain(new Error(why));
  }

  /** Unlike `add`, this refuses nothing, since these files have no other copy. */
  putBack(files) {
    if (files.length) this.#show([...files, ...this.files]);
  }

  take() {
    const { files } = this;
    if (files.length) this.#show([]);
    return files;
  }

  #show(files) {
    keepAttached(this.run.id, files);
    this.#draw(files);
    this.box.focus();
  }

  #draw(files) {
    this.files = files;
    const item = (file) => {
      const others = files.filter((other) => other !== file);
      const label = { "aria-label": `Remove ${file.name}` };
      const remove = button("button.plain", "×", () => this.#show(others), label);
      return h("li", h("span", file.name), remove);
    };
    fill(this.list, files.map(item));
  }
}
