"""Runs on the network's hosts, each of which has a folder of its own, and what is measured of them."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from benchmarks.chaos.offspring import wait_for
from benchmarks.cluster.network import ADDRESSES, Network
from benchmarks.frame import Row
from benchmarks.frame.launcher import read_records
from hogwild import config
from hogwild.errors import RunFailed
from hogwild.runs.summary import read_summary

DDP_S = 4.0
PARTITION_TIMEOUT_S = 5.0


@contextmanager
def _machines(round_trip_s: float = 0.0) -> Iterator[tuple[Network, list[Path]]]:
    with tempfile.TemporaryDirectory(prefix="hogwild-cluster-") as scratch, Network(round_trip_s) as network:
        yield network, [Path(scratch, f"host{host}") for host in range(len(ADDRESSES))]


def _launch(
    network: Network, folders: Sequence[Path], settings: Mapping[str, Any]
) -> list[subprocess.Popen[bytes]]:
    processes = []
    for host, folder in enumerate(folders):
        folder.mkdir()
        (folder / "config.toml").write_text(tomli_w.dumps(config.nest(settings)))
        torchrun = (
            f"-m torch.distributed.run --nnodes {len(folders)} --nproc-per-node 1 --max-restarts 5 "
            f"--rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400 --local-addr {ADDRESSES[host]} "
            f"--rdzv-conf is_host={host == 0}"
        )
        line = torchrun * (len(folders) > 1)
        line += " -m hogwild launch config.toml --workers 1 --run-dir run --resume"
        processes.append(network.start(host, line.split(), folder))
    return processes


def _finish(processes: Sequence[subprocess.Popen[bytes]], folders: Sequence[Path]) -> None:
    for process, folder in zip(processes, folders, strict=True):
        if process.wait(900):
            raise RunFailed(f"A host failed:\n{(folder / 'output.txt').read_text()[-4000:]}")


def _first_host(folders: Sequence[Path]) -> Path:
    """torchrun chooses which machine that is."""
    found = [folder / "run" for folder in folders if (folder / "run/summary.json").exists()]
    return next(run_dir for run_dir in found if read_summary(run_dir).status == "finished")


def hogwild(settings: Mapping[str, Any], hosts: int, round_trip_s: float = 0.0) -> Row:
    with _machines(round_trip_s) as (network, folders):
        _finish(_launch(network, folders[:hosts], settings), folders[:hosts])
        run_dir = _first_host(folders)
        summary, records = read_summary(run_dir), read_records(run_dir / "metrics.jsonl")
        reports = [record for record in records if record["kind"] == "exchange"]
        ends = [record["time"] for record in records if record["kind"] == "train"]
        assert summary.started_at is not None
        row = {
            # From the first host's first step to any host's last, so that a slow host counts.
            "samples_per_s": summary.samples / max(summary.train_seconds, max(ends) - summary.started_at),
            "accuracy": summary.eval.get("accuracy"),
            "rounds": sum(report["rounds"] for report in reports),
            "sent_bytes": network.sent_bytes(),
        }
        return row | {"rows": sum(report["rounds"] * report["rows"] for report in reports)}


def ddp(data: str, round_trip_s: float) -> Row:
    with _machines(round_trip_s) as (network, folders):
        line = ["-m", "benchmarks.cluster.ddp"]
        _finish(
            [network.start(host, [*line, host, data, DDP_S], f) for host, f in enumerate(folders)], folders
        )
        return {"samples_per_s": float((folders[0] / "output.txt").read_text().split()[-1])}


def partition(settings: Mapping[str, Any]) -> Row:
    """Cuts the link after a checkpoint, and mends it once both hosts have noticed."""
    own = {"cluster.timeout_s": PARTITION_TIMEOUT_S, "checkpoint.every_s": 1.0}
    with _machines() as (network, folders):
        processes = _launch(network, folders, {**settings, **own})
        places = ("run/checkpoints/last-*", "run/hosts/1/checkpoints/last-*")
        wait_for("a checkpoint", lambda: all(any(any(f.glob(place)) for place in places) for f in folders))
        network.set_link(up=False)
        cut_at, outputs = time.time(), [folder / "output.txt" for folder in folders]
        wait_for("the hosts to notice", lambda: all("Failed (error)" in path.read_text() for path in outputs))
        network.set_link(up=True)
        mended_at = time.time()
        _finish(processes, folders)
        summary = read_summary(_first_host(folders))
        assert summary.started_at is not None
        times = {"noticed_s": mended_at - cut_at, "resumed_s": summary.started_at - mended_at}
        return times | {"samples": summary.samples, "accuracy": summary.eval["accuracy"]}
