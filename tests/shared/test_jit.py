import os
import subprocess
import sys

from tests.launching import ROOT

KERNEL = """
from hogwild.shared.jit import compiled
from upgraded import layout

@compiled()
def offset():
    return layout.OFFSET

print(offset(), sum(offset.stats.cache_hits.values()))
"""


def run(folder, offset, **environment):
    (folder / "upgraded").mkdir(exist_ok=True)
    (folder / "upgraded/limits.py").write_text(f"MOST = {offset}\n")
    (folder / "upgraded/layout.py").write_text("from upgraded.limits import MOST\nOFFSET = MOST\n")
    if not (folder / "upgraded/kernel.py").exists():
        (folder / "upgraded/kernel.py").write_text(KERNEL)
    inherited = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    return subprocess.run(
        [sys.executable, "-B", "-c", "import upgraded.kernel"],
        cwd=folder,
        env=inherited | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        check=True,
    )


def test_a_kernel_is_cached_until_a_constant_that_it_imports_changes(tmp_path):
    assert [run(tmp_path, offset).stdout for offset in (1, 1, 2)] == ["1 0\n", "1 1\n", "2 0\n"]


def test_a_kernel_runs_with_no_folder_to_cache_it_in(tmp_path):
    blocked = tmp_path / "upgraded/__pycache__"  # A file, since root may write to any folder.
    blocked.parent.mkdir()
    blocked.touch()
    done = run(tmp_path, 3, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert done.stdout == "3 0\n"
    assert "NUMBA_CACHE_DIR" in done.stderr


def test_no_kernel_is_cached_by_numba_alone():
    sources = [path for path in (ROOT / "hogwild").rglob("*.py") if "cache=True" in path.read_text()]
    assert [path.name for path in sources] == ["jit.py"]
