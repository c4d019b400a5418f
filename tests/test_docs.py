"""The manual: its examples run, its links lead somewhere, and its page of keys is the schema's."""

import inspect
import re
import shlex
from pathlib import Path

import click
import pytest

from hogwild import config
from hogwild.cli import main
from hogwild.launch.loading import task_class
from hogwild.runs.sources import Sources
from hogwild.workloads import TASKS
from tests import config_page
from tests.launching import ROOT, run_here, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


def commands(page):
    """The arguments of each `hogwild` command, but for a synopsis, which has brackets."""
    for line in "".join(blocks(page, "")).replace("\\\n", " ").splitlines():
        if (found := re.match(r"(?:\w+=\S+ )*hogwild[- ](.*)", line)) and " [" not in line:
            yield shlex.split(found[1], comments=True)


def is_quick(words):
    """Whether it needs no GPU, no server and no data but what earlier commands have left."""
    if any(re.match(r"--gpus|task\.\w*data=", word) for word in words):
        return False
    if words[0] in ("eval", "predict", "export", "status"):
        return Path(words[1], "summary.json").exists()
    return words[0] in ("launch", "doctor") or words[:2] == ["prepare", "find"]


@each_page
def test_the_examples_run_and_each_command_is_understood(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    for example in blocks(page, "python"):
        task = re.search(r"class (\w+)\(hogwild.Task", example)
        (script := tmp_path / f"{task[1].lower() if task else 'example'}.py").write_text(example)
        run_script(script)
        assert "Finished" in capsys.readouterr().err
    for number, words in enumerate(commands(page), 1):
        assert_understood(words)
        if is_quick(words):
            shortened = ["--max-steps", number] if words[0] == "launch" else []
            if "seq2seq" in words:  # An untrained model's outputs never end.
                shortened += ["--set", "task.max_length=3"]
            assert run_here(*words, *shortened) == 0, capsys.readouterr().err


def assert_understood(words):
    """Its flags exist, and so do the keys that it sets."""
    command, rest = main.hogwild, list(words)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), rest.pop(0))
    given, _, _ = command.make_parser(click.Context(command)).parse_args(rest)
    assignments = given.get("assignments")
    settings = config.parse_assignments(assignments if isinstance(assignments, list) else [])
    options = config.combine(settings).get("task", {})
    config.validate(config.combine(settings))
    if options and not any(":" in word for word in words):
        named = [name for name in TASKS if name in words] or TASKS
        kinds = [task_class(TASKS[name], Sources()) for name in named]
        assert options.keys() <= {
            key for kind in kinds for key in inspect.signature(kind.__init__).parameters
        }


def test_the_messages_in_troubleshooting_are_real():
    source = "".join(path.read_text() for path in (ROOT / "hogwild").rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # A message may go on in the next line.
    quoted = re.findall(r"^\| `(.*?)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    assert [message for message in quoted if message not in source] == []


@each_page
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_keys_is_current():
    assert config_page.PAGE.read_text() == config_page.page(), "Run: python -m tests.config_page"
