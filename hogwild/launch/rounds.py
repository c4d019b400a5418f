"""The launcher of one host among several. Its notes to the others travel with each round of the exchange.

A checkpoint holds the agreed weights of a round, and every host's position from before that round read its
weights. So all the steps that it counts are in it, and a resume skips none.
"""

import math
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from hogwild.cluster.hosts import Host
from hogwild.errors import RunFailed
from hogwild.launch.blueprint import Blueprint
from hogwild.launch.children import Child
from hogwild.launch.keeper import Keeper, private_copy
from hogwild.launch.restarts import cause_of_death
from hogwild.launch.run import REPORT_S, Run
from hogwild.launch.signals import StopSignals
from hogwild.launch.supervisor import Supervisor
from hogwild.metrics.logs import Record, RecordLog, read_records
from hogwild.rank.channel import Message
from hogwild.runs.summary import Result
from hogwild.shared import layout as at
from hogwild.shared.arena import Tensors
from hogwild.shared.control import Counts

State = dict[str, Any]
_SUMMED = ("steps", "samples", "skipped_steps", "restarts")
_CPU_SHARE = 0.04
"""Of one core: what the exchange may take when the interval is left to adapt."""
_SHORTEST_S = 0.05


def joint_state(states: list[State], sizes: list[int] | None) -> State:
    """Reads as one host's state with another order of the data, and so resumes on any number of hosts."""
    joint = states[0] | {key: sum(state[key] for state in states) for key in _SUMMED}
    first_epoch = min(epoch for state in states for epoch, _ in state["rank_positions"])
    return joint | {
        "hosts": states,
        "sizes": sizes,
        "order": None,
        "next_step": joint["steps"],
        "unfinished_steps": [],
        "epoch": sizes and min(state["epoch"] for state in states),
        "rank_positions": [[first_epoch, 0]],
    }


def own_state(state: State, host: Host, sizes: list[int] | None, own_sizes: list[int] | None) -> State:
    """A host's part of a checkpoint's state."""
    if len(state.get("hosts", ())) == host.count:
        own = state["hosts"][host.index]
    else:
        steps, first_epoch = host.share_of(state["steps"]), min(epoch for epoch, _ in state["rank_positions"])
        own = state | (dict.fromkeys(_SUMMED, 0) if host.index else {}) | {"steps": steps, "next_step": steps}
        own |= {"order": None, "unfinished_steps": [], "rank_positions": [[first_epoch, 0]]}
    return own | {"sizes": own_sizes if state["sizes"] == sizes else state["sizes"]}


class HostKeeper(Keeper):
    def __init__(self, run: "HostRun") -> None:
        super().__init__(run.blueprint, run.run_dir, run._state, run.event)
        self._run = run
        self.pending: tuple[State, Tensors] | None = None
        """This host's position and optimiser, kept until a round has every host's position."""
        self._complete: tuple[State, dict[str, Tensors]] | None = None

    def owe_checkpoint(self) -> None:
        self._checkpoint_owed |= self.pending is None

    def complete(self, weights: Tensors) -> None:
        assert self.pending is not None
        self._complete = self._state(), {"weights": private_copy(weights), "optimizer": self.pending[1]}
        self.pending = None

    def tick(self) -> None:
        if self._complete is not None and self._can_write(time.monotonic()):
            (state, parts), self._complete = self._complete, None
            self._start_write("last", state["steps"], parts, state, self._config.checkpoint.keep)
        super().tick()

    def close(self, *, evaluate: bool, checkpoint: bool = True, failing: bool = False) -> None:
        self.pending = self._complete = None
        super().close(evaluate=evaluate, checkpoint=checkpoint and self._run.all_done, failing=failing)

    def _run_steps(self, steps: int) -> int:
        return self._run.counts().steps

    def _can_checkpoint(self, now: float) -> bool:
        return self.pending is None and self._complete is None and super()._can_checkpoint(now)

    def _take_checkpoint(self, steps: int) -> None:
        if self._closing:
            super()._take_checkpoint(self._run_steps(steps))
            return
        self._checkpoint_owed, self._checkpoint_at = False, time.monotonic() + self._config.checkpoint.every_s
        self._control.words[at.ERA] += 1
        self.pending = self._run.own_state(), private_copy(self._blueprint.optimizer_state)


class HostRun(Run):
    def __init__(
        self,
        blueprint: Blueprint,
        run_dir: Path,
        signals: StopSignals,
        resumed: Mapping[str, Any] | None,
        whole: Mapping[str, Any],
    ) -> None:
        self.host, self.whole, self.all_done = blueprint.roles.host, whole, False
        self._others: Counter[str] = Counter()
        self._states: list[State] = []
        self._logs: dict[str, RecordLog] = {}
        self._costs: Counter[str] = Counter()
        self._costs_at = 0.0
        super().__init__(blueprint, run_dir, signals, resumed)
        if resumed is not None:
            self.keeper.saved_steps = None

    def _make_keeper(self) -> HostKeeper:
        self.host_keeper = HostKeeper(self)
        return self.host_keeper

    def counts(self) -> Counts:
        return Counts(
            **{key: value + self._others[key] for key, value in vars(self.control.counts()).items()}
        )

    def own_state(self) -> State:
        return super()._state()

    def _state(self) -> State:
        return joint_state(self._states, self.whole["sizes"])

    def _result(self, **fields: Any) -> Result:
        return super()._result(**{"restarts": self.restarts + self._others["restarts"]} | fields)

    @property
    def total_steps(self) -> int | None:
        return cast(int | None, self.whole["total_steps"])

    def _limit_reached(self) -> str:
        return "max_steps" if self.counts().steps >= (self.whole["max_steps"] or math.inf) else "epochs"

    def note(self, records: list[Record], cpu_s: float, *, done: bool) -> dict[str, Any]:
        pending = self.host_keeper.pending
        return {
            "done": done,
            "counts": vars(self.control.counts()) | {"restarts": self.restarts},
            "state": self.own_state() if done else pending and pending[0],
            "checkpoint": pending is not None,
            "signal": self.signals.received,
            "stop_reason": self.stop_reason,
            "lr_scale": self.board.standing.lr_scale,
            "records": records,
            "cpu_s": cpu_s,
        }

    def hear(self, notes: list[dict[str, Any]], costs: Mapping[str, float], *, last: bool) -> None:
        others = [note for index, note in enumerate(notes) if index != self.host.index]
        self._others = sum((Counter(note["counts"]) for note in others), Counter())
        self.signals.received = self.signals.received or next(
            (n["signal"] for n in notes if n["signal"]), None
        )
        if self.host.index:
            self.board.standing.lr_scale = self.control.floats[at.LR_SCALE] = notes[0]["lr_scale"]
            if notes[0]["stop_reason"]:
                self.stop_reason = notes[0]["stop_reason"]
                self.control.stop()
        else:
            for index, note in enumerate(notes):
                for record in note["records"]:
                    self._take_over(record, index)
        self._report_costs(costs, last)
        if last or all(note["checkpoint"] for note in notes):
            self._states, self.all_done = [note["state"] for note in notes], last
            if not last:
                assert self.blueprint.roles.link is not None
                self.host_keeper.complete(self.blueprint.roles.link.agreed)
        elif any(note["checkpoint"] for note in notes):
            self.host_keeper.owe_checkpoint()

    def _take_over(self, record: Record, host: int) -> None:
        if record["kind"] == "event":
            self.event(record["event"], f"Host {host}: {record['message']}")
            return
        source = f"train_{int(record['rank'])}"
        if source not in self._logs:
            self._logs[source] = self.enter_context(RecordLog(self.run_dir, source, self._crew.send))
        self._logs[source].write(**{k: v for k, v in record.items() if k not in ("format", "source", "seq")})

    def _report_costs(self, costs: Mapping[str, float], last: bool) -> None:
        self._costs.update({"rounds": 1, **costs})
        if last or time.monotonic() >= self._costs_at:
            rounds = self._costs.pop("rounds")
            means = {key: total / rounds for key, total in self._costs.items()}
            self._events.write("exchange", self.counts().steps, rounds=rounds, last=last, **means)
            self._costs, self._costs_at = Counter(), time.monotonic() + REPORT_S


class HostSupervisor(Supervisor):
    _run: HostRun

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.cannot_scale = "it runs on several hosts"
        self._due_at: float | None = 0.0
        """None while a round is under way."""
        self._cpu_s, self._done = 0.0, False
        host = self._run.host
        names = ["events", *(f"train_{host.first_rank + rank}" for rank in range(self.workers))]
        paths = [self._run.run_dir / "logs" / f"{name}.jsonl" for name in names if host.index]
        self._offsets = {path: path.stat().st_size if path.exists() else 0 for path in paths}

    def train(self) -> None:
        self._placement.resize(self.workers)
        self._start("exchanger")
        super().train()
        self._done = True
        self.wait(lambda: self._run.all_done)

    def _environment(self, role: str, index: int) -> dict[str, str]:
        numbers = {
            "RANK": str(self._run.host.first_rank + index),
            "WORLD_SIZE": str(self._run.whole["ranks"]),
        }
        return super()._environment(role, index) | (numbers if role == "rank" else {})

    def _turn(self, timeout_s: float = 0.1) -> None:
        super()._turn(min(timeout_s, _SHORTEST_S))
        if self._halted or self._due_at is None or not (self._done or time.monotonic() >= self._due_at):
            return
        self._due_at, note = None, self._run.note(self._new_records(), self._cpu_s, done=self._done)
        for child in self._own("exchanger"):
            child.channel.send("round", note=note)

    def _new_records(self) -> list[Record]:
        """What the first host is to have of this one's logs."""
        found = []
        for path, offset in self._offsets.items():
            for record, end in read_records(path, offset):
                self._offsets[path] = end
                if record["kind"] == "train" or record.get("event") in ("restart", "warning"):
                    found.append(record)
        return found

    def _progress(self, child: Child) -> int | None:
        return None if child.role == "exchanger" and self._due_at is not None else super()._progress(child)

    def _handle(self, child: Child, message: Message) -> None:
        if message["kind"] == "exchanged":
            self._run.hear(message["notes"], message["costs"], last=message["last"])
            self._cpu_s, cpu_s = message["cpu_s"], max(note["cpu_s"] for note in message["notes"])
            adapted_s = min(max(_SHORTEST_S, cpu_s / _CPU_SHARE), self._config.cluster.timeout_s / 2)
            due_at = time.monotonic() + (self._config.cluster.interval_s or adapted_s)
            self._due_at = None if message["last"] else due_at
        elif message["kind"] != "ended" or child.role != "exchanger" or child.pid is None:
            super()._handle(child, message)
        elif not self._run.all_done and not self._halted:  # A gloo group cannot take in a successor.
            lost = child.error is not None and child.error["cause"] == "failed"
            raise RunFailed(child.error["text"] if lost and child.error else cause_of_death(child))
