"""The figures at /metrics. Only jobs on the machine have series of their own, so there are never many."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hogwild.server.machine import MIB
from hogwild.server.store import ON_THE_MACHINE
from hogwild.server.views import Views

_RUN_FIGURES = {
    "steps": "Steps that a job has finished.",
    "samples": "Samples that a job has trained on.",
    "samples_per_s": "A job's mean speed.",
    "skipped_steps": "A job's steps whose gradient was not finite.",
    "restarts": "A job's replaced processes.",
}


def registry(views: Views) -> CollectorRegistry:
    figures = CollectorRegistry(auto_describe=False)
    figures.register(_Figures(views))
    ProcessCollector(registry=figures)
    return figures


def _gauge(name: str, text: str, labels: list[str], rows: list[tuple[Any, ...]]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"hogwild_{name}", text, labels=labels)
    for *values, figure in rows:
        if isinstance(figure, int | float):
            gauge.add_metric(list(map(str, values)), figure)
    return gauge


class _Figures(Collector):
    def __init__(self, views: Views) -> None:
        self._views = views

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._machine()
        yield from self._jobs()

    def _machine(self) -> Iterator[GaugeMetricFamily]:
        machine = self._views.machine()
        yield _gauge(
            "scheduler_failing", "1 while the scheduler is in trouble.", [], [(bool(machine["problem"]),)]
        )
        for kind in ("core", "gpu"):
            units = machine[f"{kind}s"]
            leases = [(unit["number"], len(unit["jobs"]) + unit["other_leases"]) for unit in units]
            busy = [
                (unit["number"], unit["busy_percent"] / 100)
                for unit in units
                if unit["busy_percent"] is not None
            ]
            yield _gauge(f"{kind}_leases", "Leases, of any account.", [kind], leases)
            yield _gauge(f"{kind}_busy_ratio", "The share of recent time spent working.", [kind], busy)
        for name in ("memory_bytes", "memory_used_bytes"):
            yield _gauge(
                f"gpu_{name}", "GPU memory.", ["gpu"], [(gpu["number"], gpu[name]) for gpu in machine["gpus"]]
            )
        memory = [(name.removesuffix("_mb"), size * MIB) for name, size in machine["memory"].items()]
        yield _gauge("memory_bytes", "The machine's memory.", ["kind"], memory)

    def _jobs(self) -> Iterator[GaugeMetricFamily]:
        yield _gauge("jobs", "Jobs by state.", ["state"], list(self._views.counts().items()))
        runs = [((job.id, job.name), run) for job, run in self._views.runs(ON_THE_MACHINE)]
        labels = ["job_id", "name"]
        for name, text in _RUN_FIGURES.items():
            yield _gauge(
                f"job_{name.replace('_per_s', '_per_second')}",
                text,
                labels,
                [(*job, run[name]) for job, run in runs],
            )
        staleness = [(*job, run["staleness"].get("mean")) for job, run in runs]
        yield _gauge("job_staleness", "A job's mean staleness, in updates.", labels, staleness)
        scores = [(*job, *score) for job, run in runs for score in run["eval"].items()]
        yield _gauge("job_eval", "A job's newest scores.", [*labels, "metric"], scores)
