// What a run asks of the operator: an approval, or a question. `deliver(body)` sends the answer,
// and `run` is the id under which a half-written one is kept.

import { get, post } from "./api.js";
import { action, button, debounced, facts, h, once, redraw, rendered, sheet } from "./dom.js";
import { addressOf, age, refreshRuns, titleOf } from "./sidebar.js";
import { keep, kept } from "./storage.js";

const LABELS = {
  once: "Allow once",
  run: "For this run",
  rule: "Save the rule",
  sandbox: "Use the sandbox",
  no: "Refuse",
};
// A run that began to wait under an earlier release lists no offers.
const BASIC_OFFERS = ["once", "run", "no"].map((answer) => ({ answer, meaning: answer }));

const UNREAD_MS = 600; // so that a double click on one card can't answer the next

function answerButton(selector, label, send) {
  const control = Object.assign(button(selector, label, send), { disabled: true });
  setTimeout(() => (control.disabled = false), UNREAD_MS);
  return control;
}

export function approvalCard({ approval, summary, html, offers = BASIC_OFFERS }, deliver, run) {
  const hint = "If you refuse: your reason";
  const reason = h("input", { dir: "auto", placeholder: hint, "aria-label": hint });
  const key = `reason/${run}/${approval}`;
  kept(key, reason);
  const send = async (answer) => {
    const why = answer === "no" && reason.value.trim();
    await deliver({ kind: "approval", name: approval, text: why ? `no: ${why}` : answer });
    keep(key, null);
  };
  const buttons = offers.map(({ answer }) =>
    answerButton(answer === "once" ? "button.primary" : "button", LABELS[answer], () =>
      send(answer),
    ),
  );
  reason.onkeydown = ({ key, isComposing }) => {
    if (key !== "Enter" || isComposing || !reason.value.trim()) return;
    buttons[offers.findIndex(({ answer }) => answer === "no")].click();
  };
  const meanings = offers
    .filter(({ answer, meaning }) => meaning !== answer)
    .map(({ meaning }) => h("li", meaning));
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
    h("ul.meanings", meanings),
    reason,
    h("div.controls", buttons),
  );
}

export function questionCard({ question, text, choices, other, meanings = [] }, deliver, run) {
  const send = (answer) => deliver({ kind: "answer", name: question, text: answer });
  const buttons = choices.map((choice) => answerButton("button", choice, () => send(choice)));
  return h(
    "section.approval.question",
    { "aria-label": "Question" },
    h("p", { dir: "auto" }, text),
    meanings.length && h("ul.meanings", meanings.map((meaning) => h("li", meaning))),
    choices.length && h("div.controls", buttons),
    (other || !choices.length) && answerForm(send, `answer/${run}/${question}`),
  );
}

// It has a box of its own, so that a message that was being typed can't pass for the answer.
function answerForm(send, key) {
  const box = h("textarea", { rows: 1, dir: "auto", required: true, "aria-label": "Your answer" });
  kept(key, box);
  const onsubmit = action(async () => {
    if (!box.value.trim()) return (box.value = ""), box.reportValidity();
    await send(box.value);
    keep(key, null);
  });
  const form = h("form", { onsubmit }, box, h("button.primary", "Answer"));
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return form;
}

/** The runs that wait for an approval or an answer, each with the card that answers it. */
export async function inboxView(_, signal) {
  const list = h("ul.inbox");
  const note = h("div");
  const settle = debounced(() => list.classList.remove("moving"), UNREAD_MS);

  function draw({ runs, count, workspace }) {
    const before = [...list.children];
    const item = (run) =>
      once(JSON.stringify([run.id, run.asking]), () => inboxItem(run, workspace));
    redraw(list, runs.map(item));
    if (before.some((card, at) => card !== list.children[at])) {
      list.classList.add("moving"); // Another card may have slid under the pointer.
      settle();
    }
    const promise = h("p", "When a run needs an approval or an answer, it appears here.");
    redraw(
      note,
      !count && h("div.empty", h("b", "Nothing waits for you"), promise),
      count > runs.length && h("p.faint", `${count - runs.length} more appear as you answer these.`),
    );
  }

  const refresh = () => get("inbox", signal).then(draw, () => {}); // The list of runs says why.
  draw(await get("inbox", signal));
  addEventListener("runs", refresh, { signal });
  return sheet("Inbox", {}, list, note);
}

function inboxItem(run, here) {
  const { approval, question } = run.asking;
  const send = async (body) => {
    try {
      await post(`runs/${run.id}/post`, body);
    } finally {
      await refreshRuns(); // Someone else may have answered first.
    }
  };
  const batch = run.batch && !run.counts && h("a", { href: `#/batch/${run.batch}` }, "in a batch");
  const link = h("a", { href: addressOf(run), dir: "auto" }, titleOf(run));
  return h(
    "li",
    h("header", link, facts(run.agent, batch, h("time", age(run.updated)))),
    run.workspace !== here && h("p.folder", "In another folder: ", h("code", run.workspace)),
    approval && approvalCard(approval, send, run.id),
    question && questionCard(question, send, run.id),
  );
}
