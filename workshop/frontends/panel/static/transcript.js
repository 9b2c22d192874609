// A run's cards in order: those that are recorded, and the replies that are still arriving.

import { Cards, folded, givenCard, notice } from "./cards.js";
import { button, fill, fragment, h } from "./dom.js";

const NEAR_END_PX = 60;
const MOST_OUTPUT_PIECES = 400;

export class Transcript {
  #list = h("div.cards");
  #earlier = h("div.earlier");
  #scroller = h("div.scroller", { tabIndex: 0, role: "region", "aria-label": "Transcript" });
  #latest = button("button.latest", "↓ Latest", () => this.toEnd());
  #drafts = new Map(); // by round
  #calls = new Map(); // those of which only one half has come
  #scripts = new Map(); // the place inside each script's card for its calls
  #follows = true;
  #before = null; // the seq above which history has yet to be loaded

  /** `actions` has pageBefore(seq), and what the cards need. The run began with the rest. */
  constructor(actions, { given, message }) {
    this.actions = actions;
    this.cards = new Cards(actions);
    this.element = h("div.transcript", this.#scroller, this.#latest);
    const heading = [givenCard(given), message && this.cards.message({ ...message, role: "" })];
    const column = h("div.column", heading, this.#earlier, this.#list);
    const scroller = this.#scroller;
    scroller.append(column);
    this.#latest.hidden = true;
    let top = 0;
    let height = 0;
    scroller.onscroll = () => {
      const isNearEnd =
        scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
      // The browser also scrolls up by itself, when the composer shrinks and so leaves more room.
      const hasGoneUp = scroller.scrollTop < top && scroller.clientHeight <= height;
      this.#follows = isNearEnd || (this.#follows && !hasGoneUp);
      this.#latest.hidden = this.#follows;
      top = scroller.scrollTop;
      height = scroller.clientHeight;
    };
    // A card that the reader unfolds should stay where it is.
    column.onclick = ({ target }) => void (target.closest("summary") && (this.#follows = false));
    const resizing = new ResizeObserver(() => this.#follows && this.toEnd());
    [column, scroller].forEach((element) => resizing.observe(element));
  }

  toEnd() {
    this.#follows = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Load history as far back as an event, and show its card. */
  async reveal(seq) {
    this.#follows = false;
    while (this.#before > seq) this.prepend(await this.actions.pageBefore(this.#before));
    const card = this.#list.querySelector(`[data-seq="${seq}"]`);
    card?.classList.add("found");
    card?.scrollIntoView({ block: "center" });
    this.#follows = !card;
  }

  /** Put a page of history above what is shown. */
  prepend({ events, earlier }) {
    this.#before = earlier;
    const fromEnd = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#list.prepend(...events.map((event) => this.#card(event)).filter(Boolean));
    const more = async () => {
      this.#follows = false;
      this.prepend(await this.actions.pageBefore(earlier));
      (this.#earlier.querySelector("button") ?? this.#scroller).focus({ preventScroll: true });
    };
    fill(
      this.#earlier,
      earlier && ["Earlier turns are not shown.", button("button", "Show earlier", more)],
    );
    this.#scroller.scrollTop = this.#scroller.scrollHeight - fromEnd;
  }

  append(card) {
    if (card) this.#list.append(card);
  }

  apply(event) {
    const draft = this.#drafts.get(event.round);
    switch (event.kind) {
      case "round_started":
        this.#drafts.set(event.round, new Draft(this.cards, event));
        return this.append(this.#drafts.get(event.round).card);
      case "draft":
        return draft?.grow(event);
      case "thinking_delta":
        return draft?.think(event.text);
      case "round_retry":
        return draft?.startOver(event.message);
      case "tool_output":
        return this.#showOutput(event);
    }
    const card = this.#card(event);
    if (!draft) return this.append(card);
    if (card) draft.card.before(card);
    if (event.card === "turn") {
      draft.card.remove();
      this.#drafts.delete(event.round);
    }
  }

  /** A new connection tells again of all that is under way. */
  dropDrafts() {
    for (const draft of this.#drafts.values()) draft.card.remove();
    this.#drafts.clear();
  }

  #card(event) {
    if (event.card === "call") return this.#call(event);
    const card = this.cards.of(event);
    if (card) card.dataset.seq = event.provenance.seq;
    return card;
  }

  // The halves of a call come in either order, since history is read backwards.
  #call(event) {
    const half = this.#calls.get(event.call);
    const isPair = half && half.event.kind !== event.kind;
    const card = isPair ? half.card : h("details.fold.tool");
    this.cards.tool(card, { ...(isPair && half.event), ...event });
    if (card.script) this.#scripts.set(event.call, card.script);
    if (isPair) return void this.#calls.delete(event.call);
    this.#calls.set(event.call, { card, event });
    const script = this.#scripts.get(event.script);
    return script ? this.#addToScript(script, card) : card;
  }

  // A script may make thousands of calls, so they go inside its card, which counts them.
  #addToScript(script, card) {
    script.calls.append(card);
    script.count = (script.count ?? 0) + 1;
    const noun = script.count === 1 ? "call" : "calls";
    script.tally.textContent = `${script.count.toLocaleString("en")} ${noun}`;
  }

  #showOutput(event) {
    const card = this.#calls.get(event.call)?.card;
    if (!card) return;
    const output = card.querySelector(":scope > .output");
    card.open ||= !output.firstChild;
    output.append(event.text);
    if (output.childNodes.length > MOST_OUTPUT_PIECES) output.firstChild.remove();
  }
}

// The server renders each block once (panel/feed.py), so only the last is ever replaced.
class Draft {
  #thought = h("div.plain-text");
  #fold = folded("Reasoning", this.#thought);
  #ended = h("div.prose", { dir: "auto" });
  #open = h("div.prose", { dir: "auto" });
  #plain = h("div.plain-text");

  constructor(cards, event) {
    this.#fold.hidden = true;
    this.card = cards.turn(event, this.#fold, this.#ended, this.#open, this.#plain);
  }

  think(text) {
    this.#fold.hidden = false;
    extend(this.#thought, text);
  }

  grow({ ended, open, plain, is_code }) {
    if (open !== undefined) {
      this.#ended.append(fragment(ended));
      fill(this.#open, fragment(open));
      fill(this.#plain);
      this.#plain.classList.toggle("code", is_code);
    }
    if (plain) extend(this.#plain, plain);
  }

  startOver(why) {
    [this.#thought, this.#ended, this.#open, this.#plain].forEach((part) => fill(part));
    this.card.before(notice(why, "warning"));
  }
}

// In short blocks, since a browser lays out all of a block again when text is added to it.
function extend(element, text) {
  const cut = text.lastIndexOf("\n") + 1;
  const last = element.lastChild ?? element.appendChild(h("div"));
  last.append(text.slice(0, cut));
  const isFull = cut || last.childNodes.length > 1000;
  (isFull ? element.appendChild(h("div")) : last).append(text.slice(cut));
}
