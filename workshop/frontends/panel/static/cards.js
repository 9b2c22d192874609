// How each recorded event looks, with a run's ending and the prompt of a round.

import { action, button, fill, h, linkTo, modal, rendered } from "./dom.js";

const HUES = 6;

export const notice = (text, kind = "notice") => h(`p.${kind}`, text);

export const folded = (label, ...body) => h("details.fold", h("summary", label), ...body);

export class Cards {
  #hues = new Map();

  /**
   * `actions` has openPrompt(round), forkBefore(event), pictureAddress(hash), and perhaps
   * goBack(command).
   */
  constructor(actions) {
    this.actions = actions;
  }

  /** The server decides which card an event has, and words it (views/transcript.py). */
  of(event) {
    switch (event.card) {
      case "message":
        return this.message(event);
      case "turn": {
        const { verdict, reason, html } = event;
        if (verdict === "failed")
          return this.turn({ ...event, shown: true }, notice(reason, "fault"), this.#ways());
        return this.turn(event, rendered(html), reason && notice(reason, "reason"));
      }
      case "thinking":
        return quietIf(!event.shown, folded("Reasoning", rendered(event.html)));
      case "print":
        return h("pre.printed", event.text);
      case "notice":
        return noticeCard(event);
    }
  }

  turn(event, ...body) {
    const { kind, round, speaker, verdict } = event;
    const task = event.provenance.task;
    const facts = [event.model, task !== "0" && !speaker && `task ${task}`, ...(event.cost ?? [])];
    const head = h(
      "header",
      h("b", speaker || "assistant"),
      verdict && h("mark", verdict),
      h("small", facts.filter(Boolean).join(" · ")),
      round && button("button.plain", "Prompt", () => this.actions.openPrompt(round)),
    );
    const traits = { "data-kind": kind, "data-hue": speaker ? this.#hue(speaker) : "" };
    return quietIf(!event.shown, h("article.turn", traits, head, body));
  }

  message(event) {
    const { role, asked, typed, attached } = event;
    const fork = button("button.plain", "Fork here", () => this.actions.forkBefore(event));
    return h(
      "article.message",
      h("header", h("b", "you"), role === "turn" ? fork : h("small", role)),
      asked && h("p.asked", { dir: "auto" }, asked),
      h("p", { dir: "auto" }, typed),
      attached.map((file) => this.#attachment(file)),
    );
  }

  #attachment({ name, text, hash }) {
    if (!hash) return folded(name, h("pre", text));
    const href = this.actions.pictureAddress(hash);
    return h("a.picture", { href, target: "_blank" }, h("img", { src: href, alt: name }));
  }

  // The style sheet hides these once another message follows.
  #ways() {
    const { goBack } = this.actions;
    if (!goBack) return null;
    return h(
      "div.controls.ways",
      button("button", "Retry", () => goBack("/retry")),
      button("button", "Take it back", () => goBack("/undo")),
      h("small", "Either continues in a new branch."),
    );
  }

  /** Draws into `card` what is known of a call: its start, its result, or both. */
  tool(card, call) {
    const { gist, code, arguments: given } = call;
    const verdict = call.ok ? "done" : call.denied ? "refused" : "failed";
    const state = call.ok === undefined ? "no result" : verdict;
    const whose = [call.speaker, state].filter(Boolean).join(" · ");
    if (typeof code === "string") card.script ??= { tally: h("span.tally"), calls: h("div.inner") };
    card.dataset.state = state;
    card.classList.toggle("command", given?.command !== undefined);
    fill(
      card,
      h("summary", h("b", call.alias), h("code", gist), card.script?.tally, h("small", whose)),
      given && h("pre", code ?? JSON.stringify(given, null, 2)),
      card.script?.calls,
      rendered(call.html),
      h("pre.output", call.content),
    );
    return quietIf(!call.shown, card);
  }

  // By name, so that a speaker keeps its colour from one visit to the next.
  #hue(speaker) {
    if (!this.#hues.has(speaker)) {
      const taken = new Set(this.#hues.values());
      let hue = [...speaker].reduce((sum, letter) => sum + letter.codePointAt(0), 0) % HUES;
      while (taken.size < HUES && taken.has(hue)) hue = (hue + 1) % HUES;
      this.#hues.set(speaker, hue);
    }
    return this.#hues.get(speaker);
  }
}

function noticeCard({ kind, level, message }) {
  if (level === "log") return quietIf(true, h("pre.printed", message));
  if (kind === "reload_refused") return notice(`Not reloaded: ${message}`, "warning");
  if (level === "warning") return notice(message, "warning");
  return quietIf(kind.startsWith("task_"), notice(message, kind === "note" ? "note" : "notice"));
}

/** The args and the input file that a run began with. */
export function givenCard(given) {
  const row = ([name, text]) => [h("dt", name), h("dd", { dir: "auto" }, text)];
  return given.length && h("dl.given", { "aria-label": "Given" }, given.map(row));
}

function quietIf(isQuiet, card) {
  card.classList.toggle("quiet", isQuiet);
  return card;
}

/**
 * How a run has ended, and the ways to resume it, which the server works out (panel/remedies.py).
 * `actions` has resume(choices) and edit(place).
 */
export function ending({ ending, editable, ways, lost_folder }, actions) {
  const { status, error, code, html, file, waits = [] } = ending;
  const needsEdit = ways.some(({ resume }) => resume.reload);
  const controls = h(
    "div.controls.ways",
    needsEdit && editable && editLink(editable, actions.edit),
    ways.map(({ label, resume }) => button("button", label, () => actions.resume(resume))),
    ["no_model", "provider"].includes(code) &&
      h("a.button", { href: "#/models" }, "Models and keys"),
  );
  return h(
    "div.ending",
    html && h("article.result", h("header", h("b", "Result")), rendered(html)),
    file && h("article.result", h("header", h("b", file.name)), rendered(file.html)),
    error && notice(error, "fault"),
    lost_folder && h("p.reason", "The run's folder is gone: ", h("code", lost_folder)),
    controls.firstChild && controls,
    h("p.reuse"),
    notice(standing(status, waits)),
  );
}

// In a new tab, the link opens the editor alone.
function editLink(place, edit) {
  const { kind, name, line, line_today } = place;
  const href = linkTo(kind === "agents" ? "edit" : "module", name, line_today);
  const onclick = action(() => edit({ ...place, isEditing: true }));
  return h("a.button", { href, onclick }, line ? `Edit line ${line}` : "Edit the agent");
}

function standing(status, waits) {
  if (status === "interrupted") return "Interrupted: the run's process is gone";
  if (status !== "waiting") return `Run ${status}`;
  const ends = waits.map(({ until }) => until).filter(Boolean);
  if (!ends.length) return "Waiting for you, for as long as it takes";
  const time = new Date(1000 * Math.min(...ends)).toLocaleString();
  return ends.length < waits.length ? `Waiting for you until ${time}` : `Asleep until ${time}`;
}

const json = (value) => h("pre", JSON.stringify(value, null, 2));

/** Opens a dialog with exactly what one round sent. */
export function showPrompt(prompt) {
  const { model, status, cost, started, tools, options, left_out } = prompt;
  const facts = [model, status, ...cost, started && new Date(started).toLocaleString()];
  const title = h("div", h("h2", "What was sent"), h("small", facts.filter(Boolean).join(" · ")));
  const sent = h(
    "div.sent",
    { tabIndex: 0 },
    prompt.note && h("p.faint", prompt.note),
    prompt.error && h("p.fault", prompt.error),
    left_out.length && notice(`Left out for this model: ${left_out.join(", ")}`, "warning"),
    prompt.messages.map(sentMessage),
    prompt.records && folded("Not sent", json(prompt.records)),
    tools.length && folded(`Tools: ${tools.map((tool) => tool.name).join(", ")}`, json(tools)),
    prompt.schema && folded("Schema of the reply", json(prompt.schema)),
    Object.keys(options).length && folded("Options", json(options)),
    folded("Tokens and time", json(prompt.metrics)),
  );
  modal("dialog", "What was sent", (close) => [
    h("header", title, h("button", { onclick: close }, "Close")),
    sent,
  ]);
}

function sentMessage({ role, content, tool_calls, tool_call_id, native }) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  return h(
    "section",
    h("h3", role, tool_call_id && h("small", ` ${tool_call_id}`)),
    parts.map(sentPart),
    tool_calls?.map(json),
    native && folded("The provider's own data", json(native)),
  );
}

function sentPart({ text, image_url }) {
  if (!image_url) return text && h("pre", text);
  const { url } = image_url;
  return url.startsWith("data:")
    ? h("img", { src: url, alt: "A picture that was sent" })
    : h("pre", url);
}
