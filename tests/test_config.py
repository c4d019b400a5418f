import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from hogwild import InputError, config

TEXT = 'lr = 0.5\n# é\n[task]\ndata = "café"\n'
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_any_editor_saves_it(encoding, newline, tmp_path):
    (tmp_path / "my config.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert config.read_file(tmp_path / "my config.toml") == {"lr": 0.5, "task": {"data": "café"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [(TEXT.encode("latin-1"), "line 2, is not UTF-8"), (b"lr = \n", "line 1"), (b"#" * 2**21, "over 1 MiB")],
    ids=["latin-1", "syntax", "huge"],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.toml.*{message}"):
        config.read_file(tmp_path / "bad.toml")


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([key for key in config.keys() if not key.endswith(("task", "args"))]), anything)  # noqa: SIM118
def test_any_value_is_either_refused_clearly_or_stored_faithfully(key, value):
    try:
        resolved = config.resolve({}, {key: value})
    except InputError as error:
        assert key.rpartition(".")[2] in str(error)
    else:
        stored = config.tomllib.loads(tomli_w.dumps(resolved.stored()))
        assert config.resolve({}, stored).stored() == resolved.stored()


def test_what_is_not_toml_is_a_string():
    parsed = config.parse_assignments(["a=1", "b=x,y", "c=[1, 2]", 'd="3"', "e=k=v", "f=true"])
    assert parsed == {"a": 1, "b": "x,y", "c": [1, 2], "d": "3", "e": "k=v", "f": True}


def test_a_tasks_defaults_give_way():
    defaults = {
        "epochs": 3,
        "optimizer": "sgd",
        "optim.momentum": 0.9,
        "eval.metric": "top",
        "eval.mode": "max",
    }
    resolved = config.resolve(defaults, {"max_steps": 5, "optimizer": "adam", "eval.metric": "loss"})
    assert (resolved.epochs, resolved.optim.momentum, resolved.eval.mode) == (None, None, "min")


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "acc val/f1 top5 recall@10 mean_reciprocal_rank rougeL r2"),
        ("min", "loss rmse mean_rank top1_error"),
    ],
)
def test_the_direction_of_the_usual_metrics(mode, names):
    assert {config.resolve({}, {"eval.metric": name}).eval.mode for name in names.split()} == {mode}
