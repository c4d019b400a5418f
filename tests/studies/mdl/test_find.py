import pytest
from click.testing import CliRunner

from hogwild import InputError
from hogwild.cli.prepare_find import find
from hogwild.studies.mdl.find import find_rules, write_tasks


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    out = tmp_path_factory.mktemp("tasks")
    assert CliRunner().invoke(find, [str(out)]).stdout.count("--rules") == 12
    return out


def pairs(folder, split="train"):
    sides = [
        (folder / "data" / f"{split}.{side}").read_text().replace(" ", "").split("\n")[:-1]
        for side in ("src", "dst")
    ]
    return list(zip(*sides, strict=True))


@pytest.mark.parametrize(
    ("folder", "given", "held_out", "source", "answers"),
    [
        ("count-or-mem/10", [("a" * 10, "b" * 10)], 20, "", {"count": "", "mem": "b" * 10}),
        ("add-or-mul/5", [("a" * 5, "b" * 10)], 6, "aa", {"add": "b" * 7, "mem": "b" * 10, "mul": "b" * 4}),
        (
            "hierar-or-linear/4",
            [("aaaaaaaaa", "a"), ("bbbbabbbb", "a"), ("aaaabaaaa", "b"), ("bbbbbbbbb", "b")],
            16,
            "aabaa",
            {"hierar": "b", "linear": "a"},
        ),
        (
            "dax-compo/5",
            [*zip("abcde", "ABCDE", strict=True), ("Fa", "AAA")],
            4,
            "Fc",
            {"compo": "CCC", "mem_func": "AAA", "mem_prim": "C"},
        ),
    ],
)
def test_each_task_has_finds_examples_and_rules(tasks, folder, given, held_out, source, answers):
    rules = find_rules(str(tasks / folder))
    assert (list(rules.folders), rules.given) == (list(answers), len(given))
    assert pairs(tasks / folder / "fpa") == given
    for rule, path in rules.folders.items():
        train = pairs(path)
        assert train[: len(given)] == given
        assert len(dict(train)) == len(train) == len(given) + held_out
        assert dict(train)[source] == answers[rule]
        assert (
            sorted(pairs(path, "test")) == sorted(pairs(path, "valid")) == sorted((x, "") for x, _ in train)
        )


@pytest.mark.parametrize(
    ("tail", "rules", "agreement_only"),
    [
        ("", ["hierar", "linear"], False),
        ("linear", ["linear"], False),
        ("linear/data/", ["linear"], False),
        ("fpa", ["hierar", "linear"], True),
    ],
)
def test_each_of_finds_folders_can_be_named(tasks, tail, rules, agreement_only):
    found = find_rules(f"{tasks}/hierar-or-linear/4/{tail}")
    assert (list(found.folders), found.given, found.agreement_only) == (rules, 4, agreement_only)


@pytest.mark.parametrize(
    ("tail", "message"), [("dax-compo", "no RULE/data/train.src"), ("x", "not a folder")]
)
def test_other_folders_are_refused(tasks, tail, message):
    with pytest.raises(InputError, match=message):
        find_rules(str(tasks / tail))


def test_blank_lines_after_the_given_examples_are_not_counted(tmp_path):
    (folder,) = write_tasks(tmp_path, ["add-or-mul"], [5])
    (folder / "fpa/data/train.src").write_text("a a a a a\n\n")
    assert find_rules(str(folder)).given == 1


def test_a_size_that_a_task_cannot_have_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="hierar-or-linear has no size 3"):
        write_tasks(tmp_path, [], [3])
    assert not list(tmp_path.iterdir())


def test_writing_again_is_fine_but_an_edited_file_is_kept(tmp_path):
    for _ in range(2):
        (folder,) = write_tasks(tmp_path, ["dax-compo"], [3])
    (folder / "compo/data/train.dst").write_text("mine")
    with pytest.raises(InputError, match=r"train\.dst is there already"):
        write_tasks(tmp_path, ["dax-compo"], [3])
    assert (folder / "compo/data/train.dst").read_text() == "mine"
