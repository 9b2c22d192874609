// The foot of a run: what it waits for, and the box to answer in.

import { Attachments, uploadsOf } from "./attachments.js";
import { action, button, complain, fill, h, rendered } from "./dom.js";
import { modelMenu } from "./models.js";

const UNREAD_MS = 600; // so that a double click on one approval can't answer the next

// This stands in until the live feed sends the run's state (panel/feed.py).
const UNKNOWN_STATE = { is_busy: true, steering: [], queued: [], commands: [], speakers: [] };

export const unsentKey = (id) => `unsent/${id}`;

export class Composer {
  #box = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message", "data-focus": "" });
  #attachments = new Attachments(this.#box);
  #approval = h("div");
  #waiting = h("ul.waiting");
  #doing = h("small.doing", { role: "status" });
  #stop = button("button", "Stop", () => this.#stopTurn());
  #queue = button("button", "Queue", () => this.#send("queue"));
  #submit = h("button.primary");
  #rebinding = h("div.rebinding");
  #roles;
  #state = UNKNOWN_STATE;

  /** `actions` has post(body), and resume(text, uploads) for a run that is not live. */
  constructor(run, actions) {
    this.run = run;
    this.actions = actions;
    this.model = modelMenu({ onpick: (model) => this.#pick(model) });
    this.model.setAttribute("aria-label", "Model");
    this.model.choose(run.model);
    this.#roles = Object.entries(run.roles).map(([label, model]) => {
      const menu = modelMenu({});
      menu.choose(model);
      return [label, menu];
    });
    this.#rebinding.append(...this.#roles.map((parts) => h("label", ...parts)));
    this.#queue.title = "Hold it until the agent next asks";
    const buttons = [this.#attachments.button, this.#stop, this.#queue, this.#submit];
    const form = h(
      "form",
      { onsubmit: action(() => this.#send("message")) },
      this.#attachments.list,
      this.#box,
      this.#rebinding,
      h("div.controls", this.model, this.#doing, buttons),
    );
    this.element = h("footer.column", this.#approval, this.#waiting, form);
    this.#box.value = sessionStorage.getItem(unsentKey(run.id)) ?? "";
    this.#box.oninput = () => this.#write(this.#box.value);
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send(event.altKey ? "queue" : "message").catch(complain);
    };
    this.reset();
  }

  get #isLive() {
    return this.run.status === "running";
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
    this.show({ ...UNKNOWN_STATE, status });
  }

  stop() {
    if (!this.#stop.hidden) this.#stop.click();
  }

  /** Show the state that the server sent. */
  show(state) {
    const { approval, model } = state;
    // An approval that is drawn again would lose its focus and its scroll position.
    if (approval?.approval !== this.#state.approval?.approval) {
      if (this.#approval.contains(document.activeElement)) this.#box.focus();
      fill(this.#approval, approval && this.#question(approval));
    }
    if (model && model !== this.#state.model) this.model.choose((this.run.model = model));
    fill(
      this.#waiting,
      ["steering", "queued"].map((how) => state[how].map((text) => h("li", h("b", how), text))),
    );
    this.#state = state;
    this.#draw();
  }

  #draw() {
    const state = this.#state;
    const isWorking = this.#isLive && !state.is_waiting;
    const commands = state.commands.map((name) => `, /${name}`).join("");
    const work = state.speakers.length ? `Thinking: ${state.speakers.join(", ")}` : "Working…";
    const doing = state.approval ? "Waiting for your approval" : isWorking ? work : "";
    const isMute = !this.#isLive && !(this.run.takes_input && this.run.can_resume);
    this.#submit.hidden = this.#attachments.button.hidden = isMute;
    this.#box.hidden = isMute && !this.#box.value; // what was never taken can still be copied
    this.element.hidden = this.#box.hidden && !this.run.can_resume;
    this.#rebinding.hidden = this.#isLive || !this.#roles.length;
    this.#stop.hidden = !(this.#isLive && state.is_busy);
    this.#queue.hidden = !isWorking || !this.run.takes_input;
    this.#submit.textContent = isWorking ? "Steer" : "Send";
    this.#box.placeholder = isWorking
      ? "Steer the turn"
      : this.#isLive
        ? `Message${commands}`
        : "Resume with a message";
    this.#doing.textContent = state.status || doing;
  }

  #question({ approval, summary, html }) {
    const answer = (selector, label, text) => {
      const post = () => this.actions.post({ kind: "approval", name: approval, text });
      const it = Object.assign(button(selector, label, post), { disabled: true });
      setTimeout(() => (it.disabled = false), UNREAD_MS);
      return it;
    };
    const preview = rendered(html);
    const more = h("small.more", { hidden: true }, "There is more of it: scroll to its end.");
    // Phones draw no scroll bar, and the box may end neatly between two lines.
    const box = preview && preview.querySelector("pre");
    const look = () => (more.hidden = box.scrollHeight - box.scrollTop - box.clientHeight < 4);
    if (box) new ResizeObserver((box.onscroll = look)).observe(box);
    return h(
      "section.approval",
      { "aria-label": "Approval" },
      h("p", "Allow the agent to ", h("b", summary), "?"),
      preview,
      more,
      h(
        "div.controls",
        answer("button.primary", "Allow once", "once"),
        answer("button", "For this run", "run"),
        answer("button", "Refuse", "no"),
      ),
    );
  }

  async #send(kind) {
    const text = this.#box.value;
    if (!text.trim() && !this.#attachments.files.length) return;
    const [isCommand, name, rest = ""] = text.match(/^\/([\w-]+)(?:\s+(.*))?$/s) ?? [];
    if (isCommand && !(this.#isLive && this.#state.commands.includes(name))) {
      const why = this.#isLive ? `There is no command /${name} here` : "Commands need a live run";
      throw new Error(`${why}. To send it as text, put a space first.`);
    }
    const files = isCommand ? [] : this.#attachments.take();
    this.#write("");
    this.#box.focus();
    try {
      const uploads = await uploadsOf(files);
      const body = isCommand ? { kind: "command", name, text: rest } : { kind, text, uploads };
      await (this.#isLive ? this.actions.post(body) : this.actions.resume(text, uploads));
    } catch (error) {
      this.putBack(text);
      this.#attachments.add(files);
      throw error;
    }
  }

  #stopTurn() {
    this.#box.focus();
    return this.actions.post({ kind: "stop" });
  }

  #pick(text) {
    if (!this.#isLive) return; // a resume takes the menu's choice
    this.actions.post({ kind: "model", text }).catch((error) => {
      this.model.choose(this.run.model);
      complain(error);
    });
  }

  putBack(text) {
    this.#write([text, this.#box.value].filter(Boolean).join("\n"));
  }

  #write(text) {
    if (this.#box.value !== text) this.#box.value = text;
    try {
      sessionStorage.setItem(unsentKey(this.run.id), text);
    } catch {
      sessionStorage.removeItem(unsentKey(this.run.id)); // too long to keep over a reload
    }
  }
}
