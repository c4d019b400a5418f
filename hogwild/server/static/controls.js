// The buttons that steer a job, with their dialogs.

import { post, Refusal, session } from "./api.js";

const { h } = Parts;

function toast(text) {
  document.querySelector(".toast")?.remove();
  const element = h(".toast.notice.bad", { role: "alert", onclick: () => element.remove() }, text);
  document.body.append(element);
  setTimeout(() => element.remove(), 10_000);
}

async function act(job, action, body) {
  try {
    await post(`jobs/${job.id}/${action}`, body);
  } catch (error) {
    toast(error instanceof Refusal ? error.message : "The server does not answer.");
  }
  session.refresh();
}

function ask({ title, text, field, yes, no }, then) {
  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    then();
  };
  const buttons = h(".row", h("button.push", { type: "button", onclick: () => dialog.close() }, no), h("button.primary", yes));
  const form = h("form", { onsubmit }, h("h2", title), h("p.muted", text), field, buttons);
  const dialog = h("dialog", { onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

function cancel(job) {
  const running = job.command ? "It is asked to stop, and killed if it does not." : "It writes a checkpoint, and can be resumed later.";
  const text = job.state === "running" ? running : "It leaves the queue, and can be resumed later.";
  ask({ title: `Cancel job ${job.id}, ${job.name}?`, text, yes: "Cancel the job", no: "Keep it" }, () => act(job, "cancel"));
}

function scale(job) {
  const field = h("input", { type: "number", min: 1, max: 512, required: true, value: job.workers || 1, "aria-label": "Ranks" });
  const text = "New ranks get free cores while there are any, and otherwise share the job's.";
  const then = () => act(job, "scale", { workers: field.valueAsNumber });
  ask({ title: `How many ranks for job ${job.id}?`, text, field, yes: "Scale", no: "Leave it" }, then);
}

/** What can be done to a job in its state. In a list the buttons are small, and scaling is left out. */
export function controls(job, { inList = false } = {}) {
  const is = (...states) => states.includes(job.state);
  const scalable = is("running") ? job.run?.live && !job.run.live.cannot_scale : is("queued", "paused") && !job.command;
  const offered = [
    ["Scale", !inList && scalable, () => scale(job)],
    ["Pause", is("queued") || (is("running") && job.resumable), () => act(job, "pause")],
    ["Resume", is("paused") || (!inList && is("failed", "cancelled")), () => act(job, "resume")],
    ["Cancel", is("queued", "running", "pausing", "paused"), () => cancel(job)],
  ];
  return offered
    .filter(([, possible]) => possible && !session.readOnly)
    .map(([label, , onclick]) =>
      h(inList ? "button.quiet" : label === "Cancel" ? "button.danger" : "button", { onclick, "data-key": label }, label),
    );
}
