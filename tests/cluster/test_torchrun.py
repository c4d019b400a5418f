"""Hosts on loopback, each under a real torchrun."""

import socket
from contextlib import ExitStack, contextmanager

import hogwild
from hogwild.runs import checkpoints
from hogwild.runs.summary import read_summary
from tests.launching import TASKS, assert_same_weights, command, messages, records, wait_for

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def host(folder, port, flags, nodes="2", restarts=0, first=False):
    folder.mkdir(exist_ok=True)
    rendezvous = f"is_host={first},last_call_timeout=1,keep_alive_interval=2,keep_alive_max_attempt=5"
    torchrun = f"--nnodes {nodes} --nproc-per-node 1 --max-restarts {restarts} --local-addr 127.0.0.1"
    torchrun += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf {rendezvous}"
    line = [
        "-m",
        "torch.distributed.run",
        *torchrun.split(),
        "-m",
        "hogwild",
        "launch",
        "--resume",
        *flags.split(),
    ]
    return command(
        line, folder, environment=LOOPBACK | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(restarts > 0))}
    )


@contextmanager
def hosts(tmp_path, *flags, **options):
    port = free_port()
    with ExitStack() as stack:
        yield [
            stack.enter_context(host(tmp_path / f"machine{index}", port, own, first=index == 0, **options))
            for index, own in enumerate(flags)
        ]


def test_a_dense_task_on_the_env_cache_with_a_shared_folder(tmp_path):
    run_dir = tmp_path / "run"
    flags = f"--task {TASKS}:Houses --set task.notes={tmp_path} --epochs 4 --run-dir {run_dir}"
    flags += " --set task.pause_s=0.05 --set checkpoint.every_steps=40 --set schedule.kind=linear"
    with hosts(tmp_path, f"{flags} --workers 2", f"{flags} --workers 1") as started:
        assert [each.wait() for each in started] == [0, 0], started[0].output + started[1].output
    result, weights = read_summary(run_dir), hogwild.load_state_dict(run_dir)
    assert (result.status, result.steps, result.samples) == ("finished", 104, 800)
    assert_same_weights(weights, hogwild.load_state_dict(run_dir / "hosts/1"))
    assert (weights["tally"][:4] == 1).all()
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == list(range(22))
    assert {record["rank"] for record in records(run_dir, "train")} == {0, 1, 2}
    assert sum(record["steps"] for record in records(run_dir, "train")) == 104
    assert min(record["lr"] for record in records(run_dir, "train")) < 0.0005
    assert all(record["bytes"] > 0 < record["exchange_s"] for record in records(run_dir, "exchange"))
    assert result.eval["loss"] < 0.7 * records(run_dir, "eval")[0]["values"]["loss"]


def test_a_sparse_task_recovers_from_a_killed_host_without_a_shared_folder(tmp_path):
    flags = f"--task {TASKS}:Sparse --epochs 3 --workers 1 --run-dir run --set checkpoint.every_s=0.5"
    flags += f" --set task.gate={tmp_path}/gate"
    folders, port = [tmp_path / name for name in ("first", "lost", "new")], free_port()
    with host(folders[0], port, flags, restarts=5, first=True) as first:
        with host(folders[1], port, flags, restarts=5) as lost:
            wait_for(
                lambda: all(
                    checkpoints.listed(f / "run", "last") or list(f.glob("run/hosts/1/checkpoints/last-*"))
                    for f in folders[:2]
                )
            )
            for process in lost.family():
                process.kill()
        wait_for(lambda: "Contact with another host was lost" in first.output)
        (tmp_path / "gate").touch()
        with host(folders[2], port, flags, restarts=5) as new:
            assert [first.wait(), new.wait()] == [0, 0], first.output + new.output
    done = [
        path.parent
        for f in folders[::2]
        for path in f.rglob("summary.json")
        if read_summary(path.parent).status == "finished"
    ]
    (main,) = (folder for folder in done if folder.name == "run")
    assert len(done) == 2
    assert_same_weights(*map(hogwild.load_state_dict, done))
    assert read_summary(main).samples == 3 * 800
    assert hogwild.load_state_dict(main)["tally"][:3].all()
    assert any(text.startswith("Resuming at step") for text in messages(main, "start"))
    rounds = records(main, "exchange")
    assert any(record["rows"] > 0 for record in rounds)
    assert max(record["bytes"] for record in rounds) < 100_000 * 16 * 4 / 10  # A tenth of the table.


def test_one_machine_carries_on_what_two_began(tmp_path):
    flags = f"--task {TASKS}:Line --max-steps 21 --workers 1 --run-dir {tmp_path}/run"
    with hosts(tmp_path, flags, flags) as started:
        assert [each.wait() for each in started] == [0, 0], started[0].output + started[1].output
    assert (read_summary(tmp_path / "run").steps, read_summary(tmp_path / "run").stop_reason) == (
        21,
        "max_steps",
    )
    with host(tmp_path, free_port(), flags.replace("--max-steps 21", "--epochs 3"), "1", first=True) as alone:
        assert alone.wait() == 0, alone.output
    tally = hogwild.load_state_dict(tmp_path / "run")["tally"]
    assert tally[1].all()
    assert (tally[[0, 2]] == 1).all()


def test_sigterm_to_every_process_leaves_a_checkpoint(tmp_path):
    flags = f"--task {TASKS}:Line --epochs 5000 --set task.pause_s=0.05 --workers 1 --run-dir {tmp_path}/run"
    with hosts(tmp_path, flags, flags) as started:
        wait_for(lambda: (tmp_path / "run/logs/train_1.jsonl").exists())
        for process in [process for each in started for process in each.family()]:
            process.terminate()
        assert all(each.wait() for each in started)
    assert read_summary(tmp_path / "run").status == "stopped"
    assert_same_weights(*(hogwild.load_state_dict(tmp_path / name) for name in ("run", "run/hosts/1")))


def test_hosts_that_differ_are_refused(tmp_path):
    flags = f"--task {TASKS}:Line --workers 1 --run-dir {tmp_path}/run"
    with hosts(tmp_path, flags, f"{flags} --lr 0.5") as started:
        assert all(each.wait() for each in started)
    assert all(text in started[0].output for text in ("Hosts 0 and 1 differ", "lr: 0."))
    assert not (tmp_path / "run").exists()
