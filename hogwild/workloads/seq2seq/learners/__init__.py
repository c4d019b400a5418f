"""The models, by the name that `task.model` gives them."""

from hogwild.workloads.seq2seq.learners.base import Learner
from hogwild.workloads.seq2seq.learners.cnn import GatedConvolution
from hogwild.workloads.seq2seq.learners.lstm import AttentionLstm, Lstm
from hogwild.workloads.seq2seq.learners.pointer import PointerGenerator
from hogwild.workloads.seq2seq.learners.transformer import Transformer

LEARNERS: dict[str, type[Learner]] = {
    "pointer": PointerGenerator,
    "lstm": Lstm,
    "lstm_attention": AttentionLstm,
    "cnn": GatedConvolution,
    "transformer": Transformer,
}
