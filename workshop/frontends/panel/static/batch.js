// The page of a batch and of a comparison, and the form that starts a comparison.

import { get, post } from "./api.js";
import { questionCard } from "./asking.js";
import { action, button, field, fill, fillPager, fragment, h, statusMark } from "./dom.js";
import { saveEdits } from "./editor.js";
import { judgeField, modelMenu } from "./fields.js";
import { age, refreshRuns, titleOf } from "./sidebar.js";
import { keep, kept, recall } from "./storage.js";

const BATCH_REFRESH_MS = 1000;
const FILTERS = {
  "": "All",
  completed: "Completed",
  wrong: "Wrong",
  failed: "Failed",
  waiting: "Waiting",
};
const COMPARISON_REFRESH_MS = 500;

export async function batchView(id, signal) {
  const path = `batches/${encodeURIComponent(id)}`;
  if ((await get(path, signal)).is_comparison) return comparisonView(id, signal);
  const title = h("h1", { dir: "auto" });
  const facts = h("small.facts");
  const meter = h("div.meter", { role: "progressbar", "aria-label": "Rows that have ended" });
  const progress = h("p.facts.figures");
  const troubles = h("div.troubles");
  const asking = h("div");
  const ways = h("div.controls");
  const rows = h("tbody");
  const foot = h("div");
  const modelKey = `models/${id}`;
  const model = modelMenu({ onpick: (picked) => keep(modelKey, picked) });
  model.setAttribute("aria-label", "Model");
  const cancel = button("button", "Cancel batch", () => change(`runs/${batch.id}/cancel`));
  const download = h("a.button", { href: `api/${path}/output`, download: "" }, "Download");
  const compare = h("a.button", { href: `#/compare/${encodeURIComponent(id)}` }, "Compare");
  const filters = Object.keys(FILTERS).map((status) => [
    status,
    button("button", "", () => look({ status, page: 1 })),
  ]);
  // The filter and the page are still there when the user comes back from a row.
  let shown = JSON.parse(sessionStorage.getItem(path)) ?? { status: "", page: 1 };
  let batch, timer;
  let asked = 0;
  const drawn = {};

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

  async function refresh() {
    const turn = ++asked;
    const query = new URLSearchParams(shown);
    const latest = await get(path, signal); // This comes first, since it may count the rows anew.
    const page = await get(`${path}/rows?${query}`, signal);
    if (turn !== asked) return;
    if (!page.rows.length && shown.page > 1) return look({ ...shown, page: 1 });
    if (latest.model !== batch?.model) model.choose(recall(modelKey) ?? latest.model);
    batch = latest;
    drawStanding();
    if (drawn.ways !== (drawn.ways = JSON.stringify(batch.ways))) drawWays();
    if (drawn.asking !== (drawn.asking = JSON.stringify(batch.asking))) drawQuestion();
    if (drawn.page !== (drawn.page = JSON.stringify([page, shown]))) drawRows(page);
    clearTimeout(timer);
    if (batch.status === "running") timer = setTimeout(follow, BATCH_REFRESH_MS);
  }

  const follow = () => document.hidden || refresh().catch(() => {}); // The list of runs says why.

  function drawStanding() {
    const { status, counts, error, warnings, editable } = batch;
    title.textContent = titleOf(batch);
    fill(
      facts,
      statusMark(status),
      editable
        ? h("a", { href: `#/edit/${encodeURIComponent(editable.name)}` }, batch.agent)
        : batch.agent,
      batch.model && h("span", batch.model),
    );
    cancel.hidden = !["running", "waiting"].includes(status);
    download.hidden = !batch.has_output;
    compare.hidden = status === "running" || !(counts.completed + counts.failed);
    fill(
      progress,
      batch.progress.map((part) => h("span", part)),
    );
    meter.setAttribute("aria-valuemax", counts.rows);
    meter.setAttribute("aria-valuenow", counts.completed + counts.failed);
    fill(
      meter,
      ["completed", "failed", "waiting"].map((state) => counts[state] && share(state, counts)),
    );
    fill(
      troubles,
      error && h("p.fault", error),
      warnings.map((warning) => h("p.warning", warning)),
      counts.waiting &&
        !batch.asking.question &&
        h(
          "p.reason",
          "Rows that wait are answered in the ",
          h("a", { href: "#/inbox" }, "inbox"),
          ".",
        ),
    );
    for (const [name, tab] of filters) {
      const count = name === "wrong" ? batch.wrong : counts[name || "rows"];
      fill(tab, FILTERS[name], h("small", count.toLocaleString("en")));
      tab.setAttribute("aria-pressed", name === shown.status);
      tab.hidden = ["waiting", "wrong"].includes(name) && !count && shown.status !== name;
    }
  }

  function drawWays() {
    const isDue = batch.status !== "completed";
    const way = ({ label, resume }, at) =>
      button(isDue && !at ? "button.primary" : "button", label, () => resumeWith(resume));
    fill(ways, batch.ways.length && [model, batch.ways.map(way)]);
  }

  function drawQuestion() {
    const { question } = batch.asking;
    const answer = (body) => change(`runs/${batch.id}/post`, body);
    fill(asking, question && questionCard(question, answer, batch.id));
  }

  function drawRows(page) {
    const none = h("tr", h("td.faint", { colSpan: 4 }, `No ${shown.status} rows.`));
    fill(rows, page.rows.length ? page.rows.map(row) : none);
    fillPager(foot, page, (to) => look({ ...shown, page: to }));
  }

  await refresh();
  addEventListener("runs", follow, { signal }); // A terminal may have resumed it.
  return h(
    "div.batch",
    h("header.bar", h("div", title, facts), h("div.controls", cancel, compare, download)),
    h(
      "div.standing",
      meter,
      progress,
      troubles,
      asking,
      h(
        "div.filters",
        h(
          "div.tabs",
          { role: "group", "aria-label": "Rows" },
          filters.map(([, tab]) => tab),
        ),
        ways,
      ),
    ),
    h(
      "div.rows",
      h(
        "table",
        h(
          "thead",
          h(
            "tr",
            ["Row", "Status", "Result", "Spent"].map((head) => h("th", head)),
          ),
        ),
        rows,
      ),
    ),
    foot,
  );
}

function share(status, counts) {
  const part = h("i", { "data-status": status });
  part.style.width = `${(100 * counts[status]) / counts.rows}%`;
  return part;
}

function row({ id, title, status, told, spent, passed, reason }) {
  if (status === "completed" && typeof passed === "boolean") status = passed ? "pass" : "wrong";
  return h(
    "tr",
    { "data-status": status },
    h("td", { dir: "auto" }, id ? h("a", { href: `#/run/${id}` }, title || id) : title),
    h("td", statusMark(status)),
    h("td", h("div", { dir: "auto" }, told), reason && h("small", { dir: "auto" }, reason)),
    h("td", spent),
  );
}

export const compareRunView = (run, signal) => compareForm({ run }, signal);
export const compareAgentView = (agent, signal) => compareForm({ agent }, signal);

async function compareForm(subject, signal) {
  const [{ agent, baselines }, { agents }] = await Promise.all([
    get(`baselines?${new URLSearchParams(subject)}`, signal),
    get("agents", signal),
  ]);
  const name = encodeURIComponent(agent);
  const isListed = agents.some((listed) => listed.name === agent);
  const sheet = (...parts) =>
    h(
      "div.sheet",
      h(
        "header",
        h("h1", `Compare ${agent}`),
        isListed && h("a.button", { href: `#/edit/${name}` }, "Edit"),
      ),
      h("p.faint", "Runs today's file over recorded inputs, with no side effects."),
      parts,
    );
  if (!baselines.length) {
    const table = h("a.button.primary", { href: `#/table/${name}` }, "Run on a table");
    return sheet(h("div.empty", h("p", `${agent} has no finished work to compare with.`), table));
  }

  // The choices stay, so that the next edit is tried in the same way.
  const draft = `compare/${agent}/`;
  const baseline = h("select", baselines.map(baselineOption));
  const model = kept(`${draft}model`, modelMenu({ unset: () => "As recorded" }));
  const expected = kept(`${draft}expected`, h("input"));
  const expectedField = field("Expected", expected, "The column that has the right results");
  const judge = judgeField(agents, draft, "As recorded");
  const budget = kept(`${draft}budget`, h("input", { placeholder: "None" }));
  baseline.onchange = judge.control.onchange = () => {
    const chosen = baselines[baseline.selectedIndex];
    expectedField.hidden = !chosen.counts; // Only a batch has columns.
    expected.placeholder = (!judge.control.value && chosen.expected) || "None";
  };
  baseline.onchange();

  const start = action(async () => {
    const { id } = await post("comparisons", {
      baseline: baseline.value,
      model: model.value || null,
      expected: (!expectedField.hidden && expected.value.trim()) || null,
      judge: judge.control.value || null,
      budget: budget.value,
    });
    location.hash = `#/batch/${id}`;
  });
  return sheet(
    h(
      "form",
      { onsubmit: start },
      field("Baseline", baseline, "A batch or a run, which stays as it is"),
      field("Model", model),
      h("div.roles", expectedField, judge),
      field("Budget", budget, "Tokens, or dollars such as $2. Unchanged rounds cost nothing"),
      h("button.primary", "Compare"),
    ),
  );
}

function baselineOption(run) {
  return new Option([titleOf(run), run.standing, age(run.updated)].join(" · "), run.id);
}

/** A comparison's page: its progress, and then its report. */
async function comparisonView(id, signal) {
  const path = `comparisons/${encodeURIComponent(id)}`;
  const title = h("h1", { dir: "auto" });
  const facts = h("small.facts");
  const controls = h("div.controls");
  const body = h("div.report");
  let shown, timer;
  let asked = 0;

  async function refresh() {
    const turn = ++asked;
    const latest = await get(path, signal);
    if (turn !== asked) return;
    if (latest.status !== shown?.status) drawBar(latest);
    shown = latest;
    fill(body, shown.html ? report(shown.html) : standing(shown));
    clearTimeout(timer);
    if (shown.status === "running") timer = setTimeout(follow, COMPARISON_REFRESH_MS);
  }

  const follow = () => refresh().catch(() => {}); // The list of runs says why.

  async function cancel() {
    await post(`runs/${shown.id}/cancel`);
    await Promise.all([refresh(), refreshRuns()]);
  }

  function drawBar(comparison) {
    const { status, agent, model, baseline, html } = comparison;
    title.textContent = `${agent}, ${comparison.title}`;
    fill(
      facts,
      statusMark(status),
      baseline && h("a", { href: `#/${baseline.kind}/${baseline.id}` }, "the baseline"),
      model && h("span", model),
    );
    const again = baseline && h("a.button", { href: `#/compare/${baseline.id}` }, "Compare again");
    fill(
      controls,
      status === "running" ? button("button", "Cancel", cancel) : again,
      html && h("a.button", { href: `api/${path}/page`, download: "" }, "Download"),
    );
  }

  // A terminal may repeat the comparison. A report is drawn only once, so that it keeps its place.
  function notice({ detail: { runs } }) {
    const listed = runs.find((run) => run.id === shown.id);
    if (listed && (listed.updated !== shown.updated || listed.status !== shown.status)) follow();
  }

  await refresh();
  addEventListener("runs", notice, { signal });
  return h("div.batch", h("header.bar", h("div", title, facts), controls), body);
}

function standing({ status, counts, progress, error }) {
  const done = counts.completed + counts.failed;
  const bar = h("i");
  bar.style.width = `${(100 * done) / counts.rows}%`;
  const about = { "aria-label": "Rows compared", "aria-valuemax": counts.rows };
  const advice = "A part of the rows gives no score. Compare again: no round is paid for twice.";
  return h(
    "div.standing",
    h("div.meter", { role: "progressbar", "aria-valuenow": done, ...about }, done && bar),
    h(
      "p.facts.figures",
      progress.map((part) => h("span", part)),
    ),
    error && h("p.fault", error),
    status !== "running" && h("p.faint", advice),
  );
}

function report(html) {
  const view = h("div.comparison", fragment(html));
  for (const side of view.querySelectorAll("[data-run]"))
    side.append(h("a.side-run", { href: `#/run/${side.dataset.run}` }, "Open the run"));
  return view;
}
