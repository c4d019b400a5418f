import subprocess
import sys

from hogwild.server.state import StateDir

_STEP_BY_STEP = """
import sys
from pathlib import Path
from hogwild.server.state import StateDir

def pause():
    print(flush=True)
    sys.stdin.readline()

unlink, state = Path.unlink, StateDir(Path(sys.argv[1]))
Path.unlink = lambda path, **options: (pause(), unlink(path, **options))
with state.hold():
    Path.unlink = unlink
    pause()
    state.announce("new", None)
    pause()
"""


def test_a_killed_servers_address_is_not_given_out_while_the_next_one_starts(tmp_path):
    state, seen = StateDir(tmp_path), []
    state.announce("stale", None)
    command = [sys.executable, "-c", _STEP_BY_STEP, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server:
        while server.stdout.readline():
            seen.append((state.address() or {}).get("url"))
            server.stdin.write(b"\n")
    assert (seen, state.address()) == ([None, None, "new"], None)
