// The foot of a run: what it waits for, and the box to answer in.

import { Attachments, uploadsOf } from "./attachments.js";
import { action, button, complain, fill, h, rendered } from "./dom.js";
import { modelMenu } from "./models.js";
import { endsRound } from "./transcript.js";

const UNREAD_MS = 600; // so that a double click on one approval can't answer the next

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
  #commands = [];
  #thinking = new Map(); // speakers, by round
  #isAsked = false;
  #isWithinTurn = false; // it is a tool that asks
  #status = "";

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
    [this.#approval, this.#waiting].forEach((part) => fill(part));
    [this.#isAsked, this.#status] = [false, status];
    this.#thinking.clear();
    this.#draw();
  }

  stop() {
    if (!this.#stop.hidden) this.#stop.click();
  }

  apply(event) {
    switch (event.kind) {
      case "input_requested":
      case "input_taken":
        this.#isAsked = event.kind === "input_requested";
        this.#isWithinTurn = event.within_turn;
        break;
      case "round_started":
        if (event.speaker) this.#thinking.set(event.round, event.speaker);
        break;
      case "status":
        this.#status = event.text ?? "";
        break;
      case "progress":
        this.#status =
          event.done < event.total
            ? `${event.label} ${Math.floor((100 * event.done) / event.total)}%`
            : "";
        break;
      case "approval_requested":
        fill(this.#approval, this.#question(event));
        break;
      case "approval_answered":
        if (this.#approval.contains(document.activeElement)) this.#box.focus();
        fill(this.#approval);
        break;
      case "commands":
        this.#commands = Object.values(event.commands).map(({ name }) => name);
        break;
      case "model_selected":
        return this.model.choose((this.run.model = event.model));
      case "typed_back":
        return this.#putBack(event.text);
      case "typed_ahead":
        return fill(
          this.#waiting,
          ["steering", "queued"].map((how) => event[how].map((text) => h("li", h("b", how), text))),
        );
      default:
        if (!(endsRound(event.kind) && this.#thinking.delete(event.round))) return;
    }
    this.#draw();
  }

  #draw() {
    const isBusy = this.#isLive && !this.#isAsked;
    const commands = this.#commands.map((name) => `, /${name}`).join("");
    const speakers = [...new Set(this.#thinking.values())].sort().join(", ");
    const work = speakers ? `Thinking: ${speakers}` : "Working…";
    const doing = this.#approval.firstChild ? "Waiting for your approval" : isBusy ? work : "";
    const isMute = !this.#isLive && !(this.run.takes_input && this.run.can_resume);
    this.#submit.hidden = this.#attachments.button.hidden = isMute;
    this.#box.hidden = isMute && !this.#box.value; // what was never taken can still be copied
    this.element.hidden = this.#box.hidden && !this.run.can_resume;
    this.#rebinding.hidden = this.#isLive || !this.#roles.length;
    this.#stop.hidden = !(isBusy || (this.#isAsked && this.#isWithinTurn));
    this.#queue.hidden = !isBusy || !this.run.takes_input;
    this.#submit.textContent = isBusy ? "Steer" : "Send";
    this.#box.placeholder = isBusy
      ? "Steer the turn"
      : this.#isLive
        ? `Message${commands}`
        : "Resume with a message";
    this.#doing.textContent = this.#status || doing;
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
    if (isCommand && !(this.#isLive && this.#commands.includes(name))) {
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
      this.#putBack(text);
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

  #putBack(text) {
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
