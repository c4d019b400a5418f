import ast
import os

import pytest

from hogwild.runs.rerun import run_harmlessly


@pytest.mark.parametrize(
    "line",
    [
        "shutil.rmtree('run', ignore_errors=True)",
        "if os.path.exists('run'): shutil.move('run', 'old')",
        "[path.unlink() for path in pathlib.Path('run').iterdir()]",
        "os.system('rm -r run')",
        "subprocess.run(['rm', '-r', 'run'])",
        "open('run/log', 'w')",
        "pathlib.Path('new').write_text('x'); os.replace('new', 'run/log')",
        "import torch; done = [torch.save({}, 'run/log')]; print(done)",
        "from torch import save; save({}, f=pathlib.Path('run/log'))",
        "from safetensors.torch import save_file; save_file({}, 'run/log')",
    ],
)
def test_a_script_that_is_run_again_destroys_nothing(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/log").write_text("kept")
    for path in ("run/log", "run"):
        os.utime(path, (1, 1))
    own = "pathlib.Path('new').write_text('x'); os.remove('new'); reached = True"
    run_harmlessly(
        ast.parse(f"import os, pathlib, shutil, subprocess\n{line}\n{own}"), "script.py", names := {}
    )
    assert ((tmp_path / "run/log").read_text(), names["reached"], os.listdir()) == ("kept", True, ["run"])
