"""A Hugging Face encoder as the text side. Only this module needs the `huggingface` extra."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import hogwild
from hogwild.errors import missing_extra
from hogwild.workloads.vcr.sequences import Sequences


def _load(kind: str, name: str) -> Any:
    if find_spec("transformers") is None:
        raise missing_extra("task.encoder", "huggingface")
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise hogwild.InputError(
            f"Cannot load task.encoder = {name!r}. Name a model on the hub, or its folder. "
            f"transformers says: {str(error).strip().splitlines()[0]}"
        ) from None


class Pieces:
    def __init__(self, name: str, max_tokens: int) -> None:
        self._tokenizer = tokenizer = _load("AutoTokenizer", name)
        if tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
            raise hogwild.InputError(
                f"task.encoder = {name!r} has no classifier and separator tokens. Name a BERT-like encoder."
            )
        if max_tokens > tokenizer.model_max_length:
            raise hogwild.InputError(
                f"{name} reads {tokenizer.model_max_length} tokens at most. Lower task.max_tokens."
            )
        self.cls: int = tokenizer.cls_token_id
        self.sep: int = tokenizer.sep_token_id

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])


class PretrainedText(nn.Module):
    """The encoder's last states, mapped to the model's width."""

    def __init__(self, name: str, width: int, frozen: bool, sparse: bool) -> None:
        super().__init__()
        self.encoder = _load("AutoModel", name).float().train().requires_grad_(not frozen)
        # A batch has few of the word pieces, and their table is a third of a small encoder's weights.
        if type(pieces := self.encoder.get_input_embeddings()) is nn.Embedding:
            pieces.sparse = sparse
        self.project = nn.Linear(self.encoder.config.hidden_size, width)

    def forward(self, sequences: Sequences) -> Tensor:
        config, mask = self.encoder.config, sequences.mask
        inputs = {
            "input_ids": sequences.tokens.masked_fill(~mask, config.pad_token_id or 0),
            "attention_mask": mask.long(),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = sequences.segments
        states: torch.Tensor = self.encoder(**inputs).last_hidden_state
        return self.project(states)
