"""The manual: its examples run, its links lead somewhere, and its page of keys is the schema's."""

import re

import pytest

from tests import config_page
from tests.launching import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["README.md", "docs/tasks.md", "docs/own-loop.md", "docs/env-cache.md"])
def test_the_first_example_trains(name, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    with command(["example.py"], tmp_path) as script:
        assert script.wait() == 0, script.output
    assert "Finished" in script.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_page_of_keys_is_current():
    assert config_page.PAGE.read_text() == config_page.page(), "Run: python -m tests.config_page"
