// The page of a batch, and of a comparison, which is a batch that ends in a report.

import { get, post } from "./api.js";
import { questionCard } from "./asking.js";
import { button, facts, fragment, h, linkTo, once, pager, redraw, statusMark } from "./dom.js";
import { saveEdits } from "./editor.js";
import { modelMenu } from "./fields.js";
import { refreshRuns, titleOf } from "./sidebar.js";
import { keep, recall } from "./storage.js";

const REFRESH_MS = 1000;
const FILTERS = {
  "": "All",
  completed: "Completed",
  wrong: "Wrong",
  failed: "Failed",
  waiting: "Waiting",
};

export async function batchView(id, signal) {
  const path = `batches/${encodeURIComponent(id)}`;
  const element = h("div.batch");
  const modelKey = `models/${id}`;
  const model = modelMenu({ "aria-label": "Model", onpick: (picked) => keep(modelKey, picked) });
  // The filter and the page are still there when the user comes back from a row.
  let shown = JSON.parse(sessionStorage.getItem(path)) ?? { status: "", page: 1 };
  let batch, content, timer, newest;
  let asked = 0;

  const refresh = () => (newest = fetchAndDraw(++asked));

  async function fetchAndDraw(turn) {
    const latest = await get(path, signal); // This comes first, since it may count the rows anew.
    const fetched = await contentOf(latest);
    if (turn !== asked) return newest; // The caller may need the page to have been drawn.
    if (fetched.rows?.length === 0 && shown.page > 1) return look({ ...shown, page: 1 });
    if (latest.model !== batch?.model) model.choose(recall(modelKey) ?? latest.model);
    [batch, content] = [latest, fetched];
    redraw(element, batch.is_comparison ? comparison() : table());
    clearTimeout(timer);
    if (batch.status === "running") timer = setTimeout(follow, REFRESH_MS);
  }

  // A report may be long, so it is fetched again only if the comparison has been repeated.
  function contentOf({ is_comparison, status, updated }) {
    if (!is_comparison) return get(`${path}/rows?${new URLSearchParams(shown)}`, signal);
    const isSame = status === batch?.status && updated === batch.updated;
    return isSame ? content : get(`comparisons/${encodeURIComponent(id)}`, signal);
  }

  const follow = () => document.hidden || refresh().catch(() => {}); // The list of runs says why.

  function look(where) {
    sessionStorage.setItem(path, JSON.stringify((shown = where)));
    return refresh();
  }

  async function change(route, body) {
    await post(route, body);
    await Promise.all([refresh(), refreshRuns()]);
  }

  async function resumeWith(resume) {
    if (resume.reload) await saveEdits(batch.sources);
    await change(`${path}/resume`, { ...resume, model: model.value || null });
    keep(modelKey, null);
  }

  const cancel = (label) => button("button.cancel", label, () => change(`runs/${batch.id}/cancel`));
  const download = (href) => h("a.button", { href, download: "" }, "Download");

  function table() {
    const { status, agent, counts, editable, ways, asking } = batch;
    const { question } = asking;
    const answer = (body) => change(`runs/${batch.id}/post`, body);
    const isDue = status !== "completed";
    const way = ({ label, resume }, at) =>
      button(isDue && !at ? "button.primary" : "button", label, () => resumeWith(resume));
    const canCompare = status !== "running" && counts.completed + counts.failed;
    const inbox = [h("a", { href: "#/inbox" }, "inbox"), "."];
    const heads = ["Row", "Status", "Result", "Spent"].map((head) => h("th", head));
    const none = h("tr", h("td.faint", { colSpan: 4 }, `No ${shown.status} rows.`));
    const rows = h("tbody", content.rows.length ? content.rows.map(row) : none);
    return [
      bar(
        batch,
        titleOf(batch),
        editable ? h("a", { href: linkTo("edit", editable.name) }, agent) : agent,
        ["running", "waiting"].includes(status) && cancel("Cancel batch"),
        canCompare && h("a.button", { href: linkTo("compare", id) }, "Compare"),
        batch.has_output && download(`api/${path}/output`),
      ),
      standing(
        batch,
        question && once(JSON.stringify(question), () => questionCard(question, answer, batch.id)),
        counts.waiting && !question && h("p.reason", "Rows that wait are answered in the ", inbox),
        h(
          "div.filters",
          h("div.tabs", { role: "group", "aria-label": "Rows" }, Object.keys(FILTERS).map(filter)),
          ways.length && h("div.controls", once("model", () => model), ways.map(way)),
        ),
      ),
      h("div.rows", h("table", h("thead", h("tr", heads)), rows)),
      pager(content, (page) => look({ ...shown, page })),
    ];
  }

  function filter(status) {
    const count = status === "wrong" ? batch.wrong : batch.counts[status || "rows"];
    if (["waiting", "wrong"].includes(status) && !count && shown.status !== status) return null;
    const label = [FILTERS[status], h("small", count.toLocaleString("en"))];
    const traits = { key: status, "aria-pressed": status === shown.status };
    return button("button", label, () => look({ status, page: 1 }), traits);
  }

  function comparison() {
    const { status, agent, title, baseline, updated } = batch;
    const advice = "A part of the rows gives no score. Compare again: no round is paid for twice.";
    const again =
      baseline && h("a.button", { href: linkTo("compare", baseline.id) }, "Compare again");
    const origin = baseline && linkTo(baseline.counts ? "batch" : "run", baseline.id);
    return [
      bar(
        batch,
        `${agent}, ${title}`,
        origin && h("a", { href: origin }, "the baseline"),
        status === "running" ? cancel("Cancel") : again,
        content.html && download(`api/comparisons/${batch.id}/page`),
      ),
      content.html
        ? once(updated, () => report(content.html))
        : standing(batch, status !== "running" && h("p.faint", advice)),
    ];
  }

  await refresh();
  addEventListener("runs", follow, { signal }); // A terminal may have resumed it.
  return element;
}

function bar({ status, model }, title, origin, ...controls) {
  const about = facts(statusMark(status), origin, model);
  const heading = h("div", h("h1", { dir: "auto" }, title), about);
  return h("header.bar", heading, h("div.controls", controls));
}

function standing({ counts, progress, error, warnings }, ...more) {
  const share = (status) =>
    counts[status] &&
    h("i", { "data-status": status, style: `width: ${(100 * counts[status]) / counts.rows}%` });
  const meter = {
    role: "progressbar",
    "aria-label": "Rows that have ended",
    "aria-valuemax": counts.rows,
    "aria-valuenow": counts.completed + counts.failed,
  };
  return h(
    "div.standing",
    h("div.meter", meter, ["completed", "failed", "waiting"].map(share)),
    h("p.figures", facts(...progress)),
    error && h("p.fault", error),
    warnings.map((warning) => h("p.warning", warning)),
    more,
  );
}

function row({ id, title, status, told, spent, passed, reason }) {
  if (status === "completed" && typeof passed === "boolean") status = passed ? "pass" : "wrong";
  return h(
    "tr",
    { key: id, "data-status": status },
    h("td", { dir: "auto" }, id ? h("a", { href: linkTo("run", id) }, title || id) : title),
    h("td", statusMark(status)),
    h("td", h("div", { dir: "auto" }, told), reason && h("small", { dir: "auto" }, reason)),
    h("td", spent),
  );
}

function report(html) {
  const view = h("div.comparison", fragment(html));
  for (const side of view.querySelectorAll("[data-run]"))
    side.append(h("a.side-run", { href: linkTo("run", side.dataset.run) }, "Open the run"));
  return h("div.report", view);
}
