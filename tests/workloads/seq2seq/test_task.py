import json
import math
from pathlib import Path

import pytest
import torch

import hogwild
from hogwild import InputError
from hogwild.workloads.seq2seq import generated
from hogwild.workloads.seq2seq.task import Seq2Seq
from tests.workloads.commands import command

PAIRS = [("a b c", "c b a"), ("b", "b"), ("c a", "a c"), ("", ""), ("a a b c", "c b a a")]
SMALL = {"embed": 16, "hidden": 32, "dropout": 0.0}


def write_pairs(folder, split, pairs):
    folder.mkdir(exist_ok=True)
    for side, lines in zip(("src", "dst"), zip(*pairs, strict=True), strict=True):
        (folder / f"{split}.{side}").write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture
def data(tmp_path):
    for split in ("train", "val"):
        write_pairs(tmp_path / "data", split, PAIRS)
    return tmp_path / "data"


def prepared(after=None, **options):
    task = Seq2Seq(**options)
    task.context.artifacts.update(after.context.artifacts if after else {})
    task.prepare()
    return task


def fit(task, run_dir, **settings):
    return hogwild.fit(task, workers=0, run_dir=run_dir, log={"quiet": True}, **settings)


def test_names_that_the_vocabulary_lacks_are_copied_by_two_ranks_and_by_predict(tmp_path):
    run, new = tmp_path / "run", tmp_path / "new.txt"
    command("launch", "--task", "seq2seq", "--workers", 2, "--run-dir", run)
    scores = json.loads((run / "summary.json").read_text())["eval"]
    assert set(scores) == {"loss", "exact_match", "rouge1", "rouge2", "rougeL", "cut_short"}
    assert scores["exact_match"] > 0.8

    new.write_text("Ångström has filed a lawsuit against <unk> on friday .\n\n")
    options = ["--set", f"task.eval_data={new}", "--out", tmp_path / "out.jsonl"]
    command("predict", run, *options)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["line"] for row in rows] == [1, 2]
    assert rows[0]["prediction"] == "Ångström sues <unk>"


def test_no_generated_headline_can_be_written_without_copying():
    known = set(prepared(copy=False).vocabulary.target)
    assert {"sues", "profits"} < known
    assert all(
        set(pair.target.split()) - known for split in generated.SIZES for pair in generated.generate(split)
    )


@pytest.mark.parametrize("learner", ["pointer", "lstm", "lstm_attention", "cnn", "transformer"])
def test_each_learner_learns_and_decodes_a_few_pairs(data, tmp_path, learner):
    rules = {"metric": "exact_match", "mode": "max", "every_epochs": 0}
    result = fit(Seq2Seq(data=data, model=learner, **SMALL), tmp_path / "run", epochs=80, lr=0.01, eval=rules)
    assert result.eval["exact_match"] == 1
    assert result.eval["rouge1"] == 1 - 1 / len(PAIRS)  # Empty text has no ROUGE.


@pytest.mark.parametrize("loss_per", ["token", "sentence"])
def test_the_loss_counts_real_tokens_and_evaluation_weighs_them_alike(data, loss_per):
    task = prepared(data=data, model="transformer", loss_per=loss_per)
    model, corpus = task.build_model(), task.train_data()
    torch.nn.init.zeros_(model.words.weight)  # Each of 8 outputs is as likely; the pairs have 15 tokens.
    output, count = task.step(model, corpus.__getitems__(range(5))), {"token": 15, "sentence": 5}[loss_per]
    assert output["nll_sum"].item() == pytest.approx(15 * math.log(8))
    assert (output["loss"].item(), output["weight"]) == (pytest.approx(15 * math.log(8) / count), count)

    model = task.build_model().eval()
    whole = task.step(model, corpus.__getitems__(range(5)))["nll_sum"].item() / 15
    assert task.evaluate(model, [corpus[row] for row in range(5)]) == {"loss": pytest.approx(whole)}


def test_the_vocabulary_stays_with_the_run_and_with_its_weights(data, tmp_path):
    fit(Seq2Seq(data=data, **SMALL), tmp_path / "first", epochs=1)
    stored = (tmp_path / "first/artifacts/vocab.json").read_bytes()
    write_pairs(data, "train", [("x y z", "z")])  # As many words, so that the weights would load.
    fit(Seq2Seq(data=data, **SMALL), tmp_path / "second", epochs=1, init=tmp_path / "first")
    assert (tmp_path / "second/artifacts/vocab.json").read_bytes() == stored
    assert json.loads(stored)["target"] == ["a", "b", "c"]


def test_a_stored_vocabulary_of_format_1_loads_and_others_are_refused(data):
    task, stored = (
        Seq2Seq(data=data, model="lstm"),
        b'{"format": 1, "tokenizer": "spaces", "lowercase": false, "vocab_size": 5000, "min_count": 1, '
        b'"source": ["a"], "target": ["\\u00e9"]}',
    )
    task.context.artifacts["vocab.json"] = stored
    task.prepare()
    assert (task.vocabulary.source, task.vocabulary.target) == (["a"], ["é"])
    refused = {b'{"format": 2}': "Upgrade", stored[:20]: "damaged", b'{"format": 1}': "not one of seq2seq"}
    for content, message in refused.items():
        task.context.artifacts["vocab.json"] = content
        with pytest.raises(InputError, match=message):
            task.prepare()


@pytest.mark.parametrize(("name", "value"), [("tokenizer", "characters"), ("lowercase", True)])
def test_a_vocabulary_is_refused_for_text_that_is_split_another_way(data, name, value):
    with pytest.raises(InputError, match=f"made with task.{name} = {json.dumps(value)}"):
        prepared(prepared(data=data, **{name: value}), data=data)


@pytest.mark.parametrize("name", ["vocab_size", "min_count"])
def test_a_limit_that_a_kept_vocabulary_does_not_follow_is_warned_of(data, caplog, name):
    first = prepared(data=data, **{name: 2})
    prepared(first, data=data, **{name: 2})
    assert not caplog.messages
    assert prepared(first, data=data, **{name: 9}).context.artifacts == first.context.artifacts
    assert f"task.{name} = 2, and is kept, so 9 has no effect" in caplog.text


def test_a_run_that_trains_on_an_earlier_holdout_notes_that(data, tmp_path, capsys):
    options = {"data": data / "train.src", **SMALL, "max_length": 2}
    fit(Seq2Seq(**options, holdout=0.4), tmp_path / "a", max_steps=1)
    fit(Seq2Seq(**options), tmp_path / "b", max_steps=1, init=tmp_path / "a")
    assert "nothing is scored" in capsys.readouterr().err
    assert json.loads((tmp_path / "b/artifacts/holdout.json").read_text())["drawn"]["share"] == 0


def test_scoring_a_holdout_that_was_trained_on_is_warned_of(data, caplog):
    prepared(prepared(data=data / "train.src"), data=data / "train.src", holdout=0.4).val_data()
    assert "its scores are too good" in caplog.text


def test_having_nothing_to_score_is_warned_of_only_when_it_is_asked_for(data, caplog):
    task = prepared(data=data / "train.src")
    task.train_data()  # All that hogwild mdl asks for.
    assert not caplog.messages
    assert task.val_data() is None and "nothing is scored" in caplog.text


def test_empty_keys_clear_the_runs_columns(tmp_path):
    (tmp_path / "train.tsv").write_text("a\tb\nc\td\n")
    (tmp_path / "new.csv").write_text("id,text\n1,a c\n")
    options = {"data": tmp_path / "train.tsv", "holdout": 0.5}
    run = prepared(**options, source_key=1, target_key=2)
    text = (
        prepared(run, **options, eval_data=tmp_path / "new.csv", source_key="", target_key="").val_data().text
    )
    assert text.words(text.sources, 0) == ["a", "c"]


@pytest.mark.parametrize("name", ["source_key", "target_key", "data_seed"])
def test_an_option_without_effect_is_refused_in_training_and_not_in_scoring(data, name):
    task = prepared(data=data, eval_data=data / "val.src", **{name: 1})
    assert len(task.val_data()) == len(PAIRS)
    with pytest.raises(InputError, match=f"task.{name} .* Remove"):
        task.train_data()


def test_columns_may_be_for_the_scored_file_alone(data):
    (data / "other.txt").write_text("a\tb\n")
    assert len(prepared(data=data, eval_data=data / "other.txt", source_key=1, target_key=2).train_data())


def test_a_holdout_takes_pairs_and_their_words(tmp_path):
    write_pairs(tmp_path, "train", [(f"w{n}", f"w{n}") for n in range(20)])
    task = prepared(data=tmp_path, holdout=0.25)
    train, val = (set(corpus.text.lines.tolist()) for corpus in (task.train_data(), task.val_data()))
    assert (len(val), train | val, train & val) == (5, set(range(1, 21)), set())
    assert set(task.vocabulary.source) == {f"w{line - 1}" for line in train}
    assert task.defaults["eval.patience"] == 5
    assert set(prepared(data=tmp_path, holdout=0.25, data_seed=1).val_data().text.lines.tolist()) != val


def test_blank_targets_as_in_finds_folders_are_not_scored(data, caplog):
    for split in ("val", "test"):
        write_pairs(data, split, [("a", ""), ("b", "")])
    task = prepared(data=data, **SMALL)
    assert task.val_data() is None and "eval.patience" not in task.defaults and not caplog.messages
    task = prepared(data=data, eval_split="test", **SMALL)
    for use in [task.train_data, lambda: task.evaluate(task.build_model(), [task.val_data()[0]])]:
        with pytest.raises(InputError, match=r"test\.src has no targets to score"):
            use()


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_count_of_blank_targets_does_not_follow_the_batch_size(data, tmp_path, capsys, batch_size):
    write_pairs(data, "val", [("a", ""), ("b", "b"), ("c", "")])
    fit(Seq2Seq(data=data, **SMALL), tmp_path / "run", max_steps=1, batch_size=batch_size)
    assert "Warning: 2 scored pairs have an empty target" in capsys.readouterr().err


def test_a_val_split_that_is_asked_for_must_be_there(data):
    with pytest.raises(InputError, match="no val split"):
        prepared(data=data / "train.src", eval_split="val").train_data()
    assert len(prepared(data=data / "train.src", eval_data=data / "val.src").val_data()) == len(PAIRS)


def test_lowercase_characters(tmp_path):
    write_pairs(tmp_path, "train", [("Ab  c", "C b")])
    task = prepared(data=tmp_path, tokenizer="characters", lowercase=True, eval_split="train", max_length=2)
    (row,) = task.predict(task.build_model(), task.val_data()[0])
    assert (task.vocabulary.source, row["source"], row["target"]) == ([" ", "a", "b", "c"], "ab c", "c b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "cnn", "copy": True}, "'cnn' has no task.copy"),
        ({"heads": 2}, "'pointer' has no task.heads"),
        ({"model": "transformer", "embed": 12}, "multiple of task.heads"),
        ({"model": "cnn", "max_length": 1024}, "task.max_length"),
        ({"model": "gru"}, "task.model = 'gru'"),
        ({"beam": 0}, "task.beam = 0"),
        ({"dropout": 1.0}, "task.dropout = 1.0"),
        ({"holdout": 0.1}, "validation split of its own"),
        ({"eval_split": "test"}, "no test split"),
        ({"data": "nowhere"}, "does not exist"),
        ({"data": Path(__file__).parent}, "has no train.article.txt"),
    ],
)
def test_bad_options_are_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        task = prepared(**{"data": data} | options)
        task.build_model()
        task.val_data()


def test_a_sequence_beyond_the_cnns_positions_names_its_line(data):
    write_pairs(data, "train", [("a", "a"), ("a " * 1024, "a")])
    with pytest.raises(InputError, match=r"train\.src, line 2: the source has 1024 tokens"):
        prepared(data=data, model="cnn").train_data()
    task = prepared(data=data, model="cnn", max_source=1023, **SMALL)
    assert task.step(task.build_model(), task.train_data()[1])["loss"].isfinite()
