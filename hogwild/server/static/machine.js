// The use of each core and GPU, and of the memory.

const { h, card, meter, bytes, plural } = Parts;
const MIB = 2 ** 20;

const gauge = (label, figure, share) => h(".gauge", h("span.muted", label), h("span", figure), meter(share));
const owner = (unit) => (unit.jobs.length ? "ours" : unit.other_leases ? "theirs" : "free");

function cores(list) {
  const count = (kind) => list.filter((core) => owner(core) === kind).length;
  const cell = (core) => {
    const holder = { ours: `job ${core.jobs[0]}`, theirs: "leased outside this queue", free: "free" }[owner(core)];
    const title = `Core ${core.number}: ${holder}, ${Math.round(core.busy_percent)}% busy`;
    const href = core.jobs.length ? `#/jobs/${core.jobs[0]}` : null;
    return h(`a.core.${owner(core)}`, { title, href }, h("i", { style: { height: `${core.busy_percent}%` } }), core.number);
  };
  const legend = [["ours", "in this queue"], ["theirs", "leased by others"], ["free", "free"]].map(([kind, text]) =>
    h(`span.dot.${kind}`, `${count(kind)} ${text}`),
  );
  const panel = card("Cores", "filled as far as they are busy", h(".body", h(".cores", list.map(cell)), h(".row.muted.small", legend)));
  panel.classList.add("all-cores");
  panel.classList.toggle("many", list.length > 16);
  return panel;
}

function gpu(unit) {
  const jobs = unit.jobs.map((id) => h("a.link", { href: `#/jobs/${id}` }, `job ${id}`));
  const others = unit.other_leases > 0 && h("span.dot.theirs", plural(unit.other_leases, "other lease"));
  const slots = h("span", `${unit.jobs.length + unit.other_leases} of ${plural(unit.slots, "slot")} taken`);
  const use = unit.avoided ? h("span.dot.theirs", unit.avoided.replace(/^is /, "")) : [slots, others];
  const body = h(
    ".body",
    unit.busy_percent !== null && gauge("Busy", `${unit.busy_percent}%`, unit.busy_percent / 100),
    unit.memory_bytes && gauge("Memory", `${bytes(unit.memory_used_bytes)} of ${bytes(unit.memory_bytes)}`, unit.memory_used_bytes / unit.memory_bytes),
    h(".row.muted.small", use, jobs),
  );
  return card(`GPU ${unit.number}`, unit.name, body);
}

function memory({ total_mb, used_mb, reserved_mb }) {
  const body = h(
    ".body",
    gauge("In use", bytes(used_mb * MIB), used_mb / total_mb),
    gauge("Reserved by this queue", reserved_mb ? bytes(reserved_mb * MIB) : "none", reserved_mb / total_mb),
  );
  return card("Memory", bytes(total_mb * MIB), body);
}

export const machinePanel = (machine) => h(".machine", cores(machine.cores), memory(machine.memory), machine.gpus.map(gpu));
