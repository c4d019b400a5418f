"""The `seq2seq` task: its options, and how its data, learner and scores fit together."""

import inspect
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hogwild import InputError, Task
from hogwild.readers.text import line_error
from hogwild.workloads.artifacts import keep, note_holdout, recall
from hogwild.workloads.options import Count, Share, checked
from hogwild.workloads.seq2seq import generated, scores
from hogwild.workloads.seq2seq.corpus import TOKENIZERS, Batch, Corpus, Text
from hogwild.workloads.seq2seq.decoding import search
from hogwild.workloads.seq2seq.learners import LEARNERS
from hogwild.workloads.seq2seq.learners.base import Learner
from hogwild.workloads.seq2seq.pairs import SPLITS, find_split, read_pairs
from hogwild.workloads.seq2seq.vocabulary import Vocabulary, commonest

VOCABULARY = "vocab.json"

log = logging.getLogger(__name__)


class Seq2Seq(Task):
    """Learns to turn one sequence of words into another. docs/seq2seq.md describes each option."""

    @checked
    def __init__(
        self,
        *,
        data: str | Path | None = None,
        train: str | Path | None = None,
        val: str | Path | None = None,
        test: str | Path | None = None,
        val_share: Share = 0.0,
        eval_split: Literal["train", "val", "test"] = "val",
        source: str | Count | None = None,
        target: str | Count | None = None,
        tokenizer: Literal["spaces", "words", "characters"] = "spaces",
        lowercase: bool = False,
        max_source: Count | None = None,
        max_target: Count | None = None,
        vocab_size: Count = 5000,
        min_count: Count | None = None,
        learner: Literal["pointer", "lstm", "lstm_attention", "cnn", "transformer"] = "pointer",
        copy: bool | None = None,
        embed: Count | None = None,
        hidden: Count | None = None,
        layers: Count | None = None,
        heads: Count | None = None,
        dropout: Share | None = None,
        loss_per: Literal["token", "sentence"] = "token",
        beam: Count | None = None,
        max_length: Count = 200,
        length_penalty: Annotated[float, Field(ge=0, le=10)] = 1.0,
    ) -> None:
        self.files = _files(data, {"train": train, "val": val, "test": test})
        self.generated = data is None and train is None
        self.val_share, self.eval_split = val_share, eval_split
        if val_share and ("val" in self.files or self.generated):
            raise InputError(f"task.val_share = {val_share} is for data that has no val split. Remove it.")
        self.columns, self.tokenizer, self.lowercase = (source, target), tokenizer, lowercase
        self.max_source, self.max_target = max_source, max_target
        self.vocab_size, self.min_count = (
            vocab_size,
            min_count or (generated.MIN_COUNT if self.generated else 1),
        )

        self.learner, self.pointer = LEARNERS[learner], learner == "pointer"
        self.copy = self.pointer and copy is not False
        given = {"embed": embed, "hidden": hidden, "layers": layers, "heads": heads, "dropout": dropout}
        given["copy"] = self.copy if self.pointer else copy or None
        self.sizes = {name: value for name, value in given.items() if value is not None}
        for name in self.sizes.keys() - inspect.signature(self.learner).parameters.keys():
            raise InputError(
                f"The learner {learner!r} has no task.{name}. Remove it, or change task.learner."
            )
        if self.pointer and self.generated:
            self.sizes = {"embed": 32, "hidden": 64} | self.sizes
        self.loss_per = loss_per
        self.beam, self.max_length = beam or (4 if self.pointer else 1), max_length
        self.length_penalty = length_penalty
        if (positions := self.learner.max_positions) and max_length >= positions:
            raise InputError(
                f"task.max_length = {max_length} is too long for {learner!r}: keep it under {positions}."
            )
        self._texts: dict[str, Text] = {}

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        values = {"optim.clip_norm": 5.0, "checkpoint.every_steps": 500, "data.group_by_length": True}
        if self._has_val():
            values |= {"epochs": 100, "eval.patience": 5}
        return values | {"epochs": 4, "lr": 3e-3} if self.generated else values

    def prepare(self) -> None:
        if VOCABULARY not in self.context.artifacts:
            if (init := self.context.config.init) is not None:
                log.warning(
                    "%s has no vocabulary: its weights fit only the data that they were trained on.", init
                )
            keep(self, VOCABULARY, **vars(self._count_words()))
        stored = recall(self, VOCABULARY)
        if not all(isinstance(stored.get(side), list) for side in ("source", "target")):
            raise InputError(f"The run's artifacts/{VOCABULARY} is not one of seq2seq. Give a seq2seq run.")
        self.vocabulary = Vocabulary(stored["source"], stored["target"])
        if self.pointer and self.vocabulary.source != self.vocabulary.target:
            raise InputError(
                "The run's vocabulary is not one of task.learner = 'pointer'. Set its own learner."
            )

    def build_model(self) -> Learner:
        return self.learner(self.vocabulary.source_size, self.vocabulary.target_size, **self.sizes)

    def train_data(self) -> Corpus:
        return self._corpus("train")

    def val_data(self) -> Corpus | None:
        if self.eval_split == "val" and not self._has_val():
            return None
        return self._corpus(self.eval_split)

    def collate(self, samples: Batch) -> Batch:
        return samples

    def step(self, model: Learner, batch: Batch) -> dict[str, Any]:
        nll_sum = model(batch["source"], batch["lengths"].tolist(), batch["target"]).sum()
        weight = len(batch["rows"]) if self.loss_per == "sentence" and model.training else batch["tokens"]
        return {"loss": nll_sum / weight, "weight": weight, "nll_sum": nll_sum.detach()}

    def evaluate(self, model: Learner, batches: Iterable[Batch]) -> dict[str, float]:
        decoding = self.context.final or self.context.config.eval.metric != "loss"
        nats, tokens, blank, rows = 0.0, 0, 0, []
        for batch in batches:
            if not tokens and not batch["text"].targets.lengths.any():
                raise InputError(f"The {self.eval_split} split has no targets to score. Use hogwild predict.")
            blank += int((batch["text"].targets.lengths == 0).sum())
            nats += self.step(model, batch)["nll_sum"].item()
            tokens += batch["tokens"]
            rows += self.predict(model, batch) if decoding else []
        if blank and self.context.final:
            log.warning("%d scored pairs have an empty target, which counts as their reference.", blank)
        if not decoding:
            return {"loss": nats / tokens}
        compared = scores.compare([row["prediction"] for row in rows], [row["target"] for row in rows])
        return {"loss": nats / tokens, **compared, "cut_short": np.mean([row["cut_short"] for row in rows])}

    def predict(self, model: Learner, batch: Batch) -> list[dict[str, Any]]:
        limits = {"beam": self.beam, "max_length": self.max_length, "length_penalty": self.length_penalty}
        outputs = search(model, batch["source"], batch["lengths"].tolist(), **limits)  # type: ignore[arg-type]
        text, join = batch["text"], ("" if self.tokenizer == "characters" else " ").join
        rows = []
        for row, output in zip(batch["rows"], outputs, strict=True):
            source = text.words(text.sources, row)
            rows.append(
                {
                    "line": int(text.lines[row]),
                    "source": join(source),
                    "prediction": join(self.vocabulary.spell(output.ids, source)),
                    "target": join(text.words(text.targets, row)),
                    "log_prob": output.log_prob,
                    "cut_short": not output.ended,
                }
            )
        return rows

    def _has_val(self) -> bool:
        """FIND's folders have a val split whose targets are all blank. There is nothing to score in it."""
        if self.eval_split != "val" or self.val_share:
            return True
        if "val" not in self.files:
            return self.generated
        return any(
            pair.target.strip() for pair in read_pairs(self.files["val"], *self.columns, need_targets=True)
        )

    def _text(self, split: str) -> Text:
        if self.val_share and split != "test":
            whole = self._read("train")
            # The same pairs whatever the seed, so that `hogwild eval` and other runs hold out the same.
            note_holdout(self, len(whole), self.val_share, 0)
            order = np.random.RandomState(0).permutation(len(whole))
            held = max(1, round(self.val_share * len(whole)))
            if held == len(whole):
                raise InputError(
                    f"task.val_share = {self.val_share} leaves none of {held} pairs to train on."
                )
            return whole.select(np.sort(order[:held] if split == "val" else order[held:]))
        return self._read(split)

    def _read(self, split: str) -> Text:
        if split not in self._texts:
            if split in self.files:
                pairs = read_pairs(self.files[split], *self.columns, need_targets=split != "test")
            elif self.generated:
                pairs = generated.generate(split)
            else:
                raise InputError(f"There is no {split} split. Give its file as task.{split}.")
            split_up = TOKENIZERS[self.tokenizer]
            text = Text.of(pairs, (lambda line: split_up(line.lower())) if self.lowercase else split_up)
            if not len(text):
                raise InputError(f"{self.files[split]} is empty. Give a file with at least one pair.")
            self._texts[split] = text
        return self._texts[split]

    def _count_words(self) -> Vocabulary:
        if self.generated:
            log.info("No task.data was given, so the data is generated: made-up news and its headlines.")
        text = self._text("train")
        sources, targets = text.sources.cut(self.max_source), text.targets.cut(self.max_target)
        counts = [text.counts(sources, targets)] * 2 if self.pointer else map(text.counts, (sources, targets))
        return Vocabulary(*(commonest(side, self.vocab_size, self.min_count) for side in counts))

    def _corpus(self, split: str) -> Corpus:
        corpus = Corpus(self._text(split), self.vocabulary, self.max_source, self.max_target, self.copy)
        for name, side in (("source", corpus.sources), ("target", corpus.targets)):
            limit, row = self.learner.max_positions, side.lengths.argmax()
            if limit and side.lengths[row] >= limit:
                problem = f"the {name} has {side.lengths[row]} tokens. Set task.max_{name} to under {limit}."
                raise line_error(
                    self.files.get(split) or self.files["train"], int(corpus.text.lines[row]), problem
                )
        return corpus


def _files(data: str | Path | None, named: dict[str, str | Path | None]) -> dict[str, Path]:
    """The file of each split that there is."""
    files = {split: Path(path).expanduser() for split, path in named.items() if path is not None}
    if data is None:
        return files
    place = Path(data).expanduser()
    if place.is_file():
        if "train" in files:
            raise InputError(f"task.data = '{data}' and task.train both name a training file. Remove one.")
        return files | {"train": place}
    if not place.is_dir():
        raise InputError(f"task.data = '{data}' does not exist. Give a folder of splits, or one file.")
    found = {split: path for split in SPLITS.keys() - files.keys() if (path := find_split(place, split))}
    if not found and not files:
        raise InputError(
            f"{place} has no train.article.txt, train.src, train.jsonl, train.csv or train.tsv. "
            "Name the files with task.train, task.val and task.test."
        )
    return found | files
