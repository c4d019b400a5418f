// Runs side by side: any that were ticked, and those of a sweep with its ranking.

import { get, getCharts } from "./api.js";
import { JOB_COLUMNS } from "./jobs.js";

const { h, fill, number, plural, state, empty, notice, card, table, NOTHING } = Parts;
const TRIALS_DRAWN = 8;
const RUNS_DRAWN = 100;
const BANDS = "Runs that differ only in their seed are drawn as their mean, with a band of one standard deviation.";

async function showCharts(ids, grid, box) {
  const drawn = ids.length ? await getCharts(ids) : { charts: [], problems: [] };
  const nothing = h("section.card", empty("No curves", "There is no run with a recorded step to draw."));
  fill(box, drawn.problems.map(notice), !drawn.charts.length && nothing);
  grid.show(drawn.charts);
}

export function comparePage(root, grid, list) {
  const ids = [...new Set(list.split(",").map(Number))];
  const [problems, below] = [h(".stack"), h(".stack")];
  root.append(h("div", h("h1", `Comparing ${plural(ids.length, "run")}`), h("p.muted", BANDS)), problems, grid.element, below);
  return async () => {
    document.title = "Comparison · hogwild";
    await showCharts(ids, grid, problems);
    const { jobs } = await get("jobs", [["limit", ids.length], ...ids.map((id) => ["id", id])]);
    fill(below, card("Runs", null, table(JOB_COLUMNS, jobs, (job) => job.id)));
  };
}

export function sweepsPage(root) {
  const box = h("section.card");
  root.append(box);
  const columns = [
    ["Sweep", ({ name }) => h("a.name", { href: `#/sweeps/${name}` }, name), ".wrap"],
    ["States", ({ counts }) => Object.entries(counts).map(([name, count]) => [state(name), h("span.muted", ` ${number(count)}\u2003`)])],
    ["Jobs", ({ counts }) => number(Object.values(counts).reduce((sum, count) => sum + count)), ".number"],
  ];
  const example = h("code", "hogwild sweep --task my_task.py:MyTask --vary lr=0.001,0.01 --seeds 3");
  return async () => {
    const { groups } = await get("groups");
    document.title = "Sweeps · hogwild";
    const nothing = empty("No sweeps yet", "A sweep queues a job for each setting and seed, and ranks the settings:", example);
    fill(box, groups.length ? [h("header", h("h2", "Sweeps")), table(columns, groups, ({ name }) => name)] : nothing);
  };
}

export function sweepPage(root, grid, name) {
  const [above, problems] = [h(".stack"), h(".stack")];
  root.append(above, problems, grid.element);
  const setting = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const trial = ({ varied }) => Object.entries(varied).map(([key, value]) => `${key}=${setting(value)}`).join("  ") || "as submitted";
  const seed = (job) => {
    const result = job.state === "finished" ? (job.score === null ? "no score" : number(job.score)) : job.state;
    return h("a.state", { href: `#/jobs/${job.id}`, "data-state": job.state }, `job ${job.id}: ${result}`);
  };
  const described = ["Trial", (each) => h("span.mono", trial(each))];
  const seeds = ["Seeds", ({ jobs }) => h(".row", jobs.map(seed)), ".wrap"];
  const ranking = [
    ["Rank", (_, index) => index + 1, ".number"],
    described,
    ["Mean", ({ mean }) => h("b", number(mean, 5)), ".number"],
    ["Spread", ({ std }) => (std === null ? NOTHING : `± ${number(std, 2)}`), ".number"],
    seeds,
  ];
  return async () => {
    const group = await get(`groups/${name}`);
    const trials = [...group.ranked, ...group.unfinished];
    // One that has diverged would flatten the curves of all the others.
    const healthy = trials.filter(({ jobs }) => jobs.every((job) => job.state !== "failed"));
    const scope = [healthy.length > TRIALS_DRAWN && `The first ${TRIALS_DRAWN} trials are drawn. `, healthy.length < trials.length && "Trials with a failed job are not drawn. "];
    const order = `by the best ${group.metric} of each seed, ${group.mode === "min" ? "lowest" : "highest"} mean first`;
    const none = empty("Nothing to rank yet", "A trial is ranked once all its seeds have finished with a score.");
    document.title = `${name} · hogwild`;
    fill(
      above,
      h(".row", h("h1", name), h("span.muted", plural(trials.length, "trial"))),
      card("Ranking", order, group.ranked.length ? h(".scroll", table(ranking, group.ranked)) : none),
      group.unfinished.length > 0 && card("Unfinished", null, h(".scroll", table([described, seeds], group.unfinished))),
      h("p.muted", scope, BANDS),
    );
    const ids = healthy.slice(0, TRIALS_DRAWN).flatMap(({ jobs }) => jobs.map((job) => job.id));
    await showCharts(ids.slice(0, RUNS_DRAWN), grid, problems);
  };
}
