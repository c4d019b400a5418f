// The first page: the machine, the jobs on it, the queue, and the jobs that have ended.

import { get, session } from "./api.js";
import { controls } from "./controls.js";
import { machinePanel } from "./machine.js";

const { h, fill, number, duration, moment, plural, state, meter, empty, table, NOTHING } = Parts;
const PAGE = 50;
const TABS = {
  All: [],
  Running: ["running", "pausing", "cancelling"],
  Queued: ["queued"],
  Paused: ["paused"],
  Finished: ["finished"],
  Failed: ["failed"],
  Cancelled: ["cancelled"],
};
// Kept while other pages are shown, so that going back finds the list as it was left.
const view = { tab: "All", search: "", offset: 0, chosen: new Set() };

export const remark = (job) => job.reason ?? job.note ?? (job.state === "failed" && job.exit_code ? `exit status ${job.exit_code}` : null);
export const groupTag = (job) => job.group && h("a.tag", { href: `#/sweeps/${job.group}` }, job.group);

export function resources(job) {
  const workers = job.workers || 1;
  const size = job.command ? plural(job.cores.length || workers, "core") : plural(workers, "rank");
  const shared = !job.command && job.cores.length > 0 && job.cores.length !== workers ? ` on ${plural(job.cores.length, "core")}` : "";
  const gpus = job.gpus.length ? `GPU ${job.gpus.join(", ")}` : job.gpu_count && plural(job.gpu_count, "GPU");
  return size + shared + (gpus ? `, ${gpus}` : "");
}

function progress({ progress: done }) {
  if (!done) return NOTHING;
  if (!done.total_steps) return number(done.steps);
  return h(".progress", number(done.steps), h("span.muted", ` / ${number(done.total_steps)}`), meter(done.steps / done.total_steps));
}

function elapsed(job) {
  const since = job.state === "queued" ? job.submitted_at : job.state !== "paused" && job.started_at;
  const text = since ? duration((job.ended_at ?? Date.now() / 1000) - since) : NOTHING;
  return h("span", { title: `Submitted ${moment(job.submitted_at)}` }, text);
}

const title = (job) => [
  h("a.name", { href: `#/jobs/${job.id}` }, job.name),
  groupTag(job),
  job.priority !== 0 && [" ", h("span.tag", `priority ${job.priority}`)],
  remark(job) && h(".muted.small", remark(job)),
];

export const JOB_COLUMNS = [
  ["Job", (job) => h("span.muted", job.id), ".number"],
  ["Name", title, ".wrap"],
  ["State", (job) => state(job.state)],
  ["Size", resources],
  ["Steps", progress, ".number"],
  ["Best", (job) => [job.progress?.score != null && h("span.muted.small", `${job.metric} `), number(job.progress?.score)], ".number"],
  ["Time", elapsed, ".number"],
];

export function jobsPage(root) {
  const [machineBox, tabs, compare, list] = [h("div"), h(".row.tabs"), h("div"), h("div")];
  const change = (changes) => {
    Object.assign(view, { offset: 0 }, changes);
    session.refresh();
  };
  const oninput = () => change({ search: search.value.trim() });
  const search = h("input.push", { type: "search", placeholder: "Name, sweep or id", "aria-label": "Search", maxlength: 200, value: view.search, oninput });
  root.append(machineBox, h("section.card", h("header.row", tabs, search, compare), list));

  function showCompare() {
    const onclick = () => (location.hash = `#/compare/${[...view.chosen].sort((a, b) => a - b)}`);
    const options = { id: "compare", onclick, disabled: view.chosen.size < 2, title: "Tick two or more runs" };
    fill(compare, h("button", options, "Compare", view.chosen.size > 0 && ` ${view.chosen.size}`));
  }

  function tick(job) {
    const onclick = () => {
      if (!view.chosen.delete(job.id)) view.chosen.add(job.id);
      showCompare();
    };
    return job.run_dir && h("input", { type: "checkbox", checked: view.chosen.has(job.id), "aria-label": `Compare job ${job.id}`, onclick });
  }

  function pager({ total, jobs }) {
    const step = (label, offset) => h("button.quiet", { disabled: offset < 0 || offset >= total, onclick: () => change({ offset }) }, label);
    const range = `${number(view.offset + 1)} to ${number(view.offset + jobs.length)} of ${number(total)}`;
    return total > PAGE && h(".pager.row", h("span.muted.small", range), h(".push", step("Previous", view.offset - PAGE), step("Next", view.offset + PAGE)));
  }

  return async (machine) => {
    const query = [["search", view.search], ["limit", PAGE], ["offset", view.offset], ...TABS[view.tab].map((name) => ["state", name])];
    const page = await get("jobs", query);
    if (view.offset && !page.jobs.length) return change({});
    const count = (states) => (states.length ? states : Object.keys(page.counts)).reduce((sum, name) => sum + page.counts[name], 0);
    const tab = ([name, states]) =>
      h("button.quiet", { "aria-pressed": String(name === view.tab), onclick: () => change({ tab: name }) }, `${name} `, h("span.muted", number(count(states))));
    const columns = [["", tick], ...JOB_COLUMNS, ["", (job) => h(".actions", controls(job, { inList: true }))]];
    const nothing = count([])
      ? empty("No job matches", "Try another tab, or another search.")
      : empty("No jobs yet", "Queue one from a shell on this machine:", h("code", "hogwild submit --task my_task.py:MyTask --workers 4"));
    document.title = "Jobs · hogwild";
    fill(machineBox, machinePanel(machine));
    fill(tabs, Object.entries(TABS).map(tab));
    showCompare();
    fill(list, page.jobs.length ? [table(columns, page.jobs, (job) => job.id), pager(page)] : nothing);
  };
}
