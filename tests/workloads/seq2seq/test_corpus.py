import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from hogwild.workloads.seq2seq.corpus import TOKENIZERS, Corpus, Text
from hogwild.workloads.seq2seq.pairs import Pair
from hogwild.workloads.seq2seq.scores import ROUGE, compare
from hogwild.workloads.seq2seq.vocabulary import END, PAD, UNK, Vocabulary, commonest

VOCABULARY = Vocabulary(["<pad>", "buys"], ["<pad>", "buys"])
PAIRS = [("zo buys ka zo", "ka zo buys it"), ("", "zo"), ("<pad> ka", "")]


def text_of(pairs):
    return Text.of((Pair(line, *pair) for line, pair in enumerate(pairs, 1)), str.split)


def test_an_unknown_word_has_one_id_in_its_source_and_target_and_none_in_other_pairs():
    batch = Corpus(text_of(PAIRS), VOCABULARY, None, None, copy=True).__getitems__([0, 1, 2])
    assert batch["source"].tolist() == [[6, 5, 8, 6, END], [END, PAD, PAD, PAD, PAD], [4, 7, END, PAD, PAD]]
    assert batch["target"].tolist() == [[8, 6, 5, UNK, END], [UNK, END, PAD, PAD, PAD], [END] + [PAD] * 4]
    assert (batch["lengths"].tolist(), batch["tokens"]) == ([5, 1, 3], 8)
    assert VOCABULARY.spell([8, 6, 5, UNK], PAIRS[0][0].split()) == ["ka", "zo", "buys", "<unk>"]


def test_without_copying_unknown_words_are_unk():
    batch = Corpus(text_of(PAIRS), VOCABULARY, None, None, copy=False)[0]
    assert batch["source"].tolist() == [[UNK, 5, UNK, UNK, END]]
    assert batch["target"].tolist() == [[UNK, UNK, 5, UNK, END]]


def test_a_word_that_was_cut_off_cannot_be_copied_and_the_reference_stays_whole():
    corpus = Corpus(text_of(PAIRS), VOCABULARY, 2, 2, copy=True)
    assert (corpus[0]["source"].tolist(), corpus[0]["target"].tolist()) == ([[6, 5, END]], [[UNK, 6, END]])
    assert corpus.text.words(corpus.text.targets, 0) == ["ka", "zo", "buys", "it"]


def test_only_the_chosen_rows_and_uncut_words_are_counted():
    text = text_of([("a a b", "x"), ("c", "x"), ("", "x"), ("é a d", "x"), ("e", "x")]).select(
        np.array([0, 2, 3])
    )
    counts = text.counts(text.sources.cut(2))
    assert {word: count for word, count in counts.items() if count} == {"a": 3, "é": 1}


def test_the_commonest_words_get_ids_that_do_not_depend_on_their_counts():
    assert commonest({"z": 9, "b": 2, "a": 2, "c": 1}, limit=2, min_count=1) == ["a", "z"]
    assert commonest({"z": 9, "b": 2, "a": 2, "c": 1}, limit=9, min_count=2) == ["a", "b", "z"]


def test_an_accent_is_the_same_however_it_is_stored():
    assert Text.of([Pair(1, "caf\u00e9", "cafe\u0301")], str.split).all_words() == ["caf\u00e9"]


def test_the_words_tokenizer_keeps_numbers_and_other_scripts_whole():
    assert TOKENIZERS["words"]("U.S. firm's 7,000.5 (हिन्दी).") == [
        "U.S",
        ".",
        "firm's",
        "7,000.5",
        "(",
        "हिन्दी",
        ")",
        ".",
    ]


def test_scores_are_rouge_scores_own_on_english_and_also_work_in_other_scripts():
    output, reference = "U.S.-Japan rift hurts 7,000 exporters_", "exporters fear u.s. japan rift"
    theirs = RougeScorer(list(ROUGE)).score(reference, output)
    assert compare([output], [reference]) == {"exact_match": 0} | {
        name: theirs[name].fmeasure for name in ROUGE
    }
    assert compare(["δύο λέξεις", "ένα"], ["δύο λέξεις", "δύο"]) == dict.fromkeys(
        ["exact_match", *ROUGE], 0.5
    )


@pytest.mark.parametrize("text", ["中国央行降", "ひらカナー", "ก\u0e34นขา", "中国ab行降"])
def test_rouge_counts_each_character_of_a_script_without_spaces(text):
    scores = compare([text[:-1] + "x"], [text])
    assert [scores[name] for name in ROUGE] == pytest.approx([4 / 5, 3 / 4, 4 / 5])
