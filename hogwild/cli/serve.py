"""`hogwild serve`."""

import logging
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from hogwild.errors import missing_extra
from hogwild.server.state import default_state_dir

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default=default_state_dir,
    help="The queue, the logs and the tokens. Default: HOGWILD_STATE_DIR, or ~/.local/state/hogwild.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=lambda: 20000 + os.getuid() % 10000,
    help="0 takes any free one. Default: 20000 + the last four digits of your user id.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: loopback.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A further name under which it is reached.")
@click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this certificate (PEM).")
@click.option("--tls-key", type=_FILE, help="The certificate's key.")
@click.option("--allow-plain-http", is_flag=True, help="Listen beyond loopback without TLS.")
@click.option(
    "--slots-per-gpu", type=click.IntRange(1, 16), default=1, help="Jobs that may share a GPU. Default: 1."
)
@click.option(
    "--stop-timeout-s",
    type=click.FloatRange(0, 86400),
    default=120.0,
    help="How long a paused or cancelled job has to checkpoint before it is killed. Default: 120.",
)
def serve(**options: Any) -> None:
    """Run the queue and its dashboard. Jobs go on running when it stops."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("hogwild serve", "server")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start an idle thread per core.
    from hogwild.server import serve as server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))  # uvicorn raises it again once it has shut down.
    server.serve(server.Options(**options))
