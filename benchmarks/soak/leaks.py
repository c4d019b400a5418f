"""The server's memory and descriptors while one job after another is run and looked at."""

from benchmarks.frame import MB, Row
from benchmarks.soak.records import write_run
from benchmarks.soak.server import Server, until

SAMPLES = 6


def measure(server: Server, jobs: int) -> Row:
    """Each job has a run folder of its own, so the cache of charts fills and then has to turn over.

    Memory rises for the first several hundred jobs, so it takes more than those to tell a leak.
    """
    template = write_run(server.folder / "template", 20)
    server.start()
    process, samples, done = server.process, [], 0
    for sample in range(1, SAMPLES + 1):
        while done < jobs * sample // SAMPLES:
            done += 1
            run_dir = str(server.folder / f"run-{done}")
            job_id = server.submit(command=["cp", "-r", str(template), run_dir], run_dir=run_dir)
            server.drain()
            server.look_at(job_id)
        until(lambda: len(process.net_connections("tcp")) == 1, "the server to close its connections")
        samples.append({"jobs": done, "rss_mb": process.memory_info().rss / MB, "fds": process.num_fds()})
    return {"samples": samples}
