"""A coder on a Hugging Face text encoder: frozen, with low-rank adapters, or fully trained."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ..records.patients import Indices
from ..study.coders import Transformer
from ..study.encoders import make_encoder
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Reader, Reading
from .layers import Dense, Dropout, standardise
from .subwords import find_markers, load_tokenizer

GAINS = {"head": 1, "lora": 4, "all": 50}
"""An encoder bears far less noise than a head. With a longer vector, small steps suit both."""

_TOKENS_AT_ONCE = 2048
# What the attention's query and value layers are called, in one family or another.
_ADAPTED = {"query", "value", "q", "v", "q_lin", "v_lin", "q_proj", "v_proj", "Wqkv"}
_ADAPTED |= {"query_proj", "value_proj"}


class TransformerCoder(DeepCoder):
    """A report is cut into chunks of equal length. Its vector is the mean over all its tokens."""

    def __init__(self, study: Study, settings: Transformer, blueprint: Blueprint) -> None:
        encoder = make_encoder(study.attachments.encoder or "")
        super().__init__(study, settings, blueprint, encoder.config.hidden_size)
        nn.init.zeros_(self.heads.weight)
        if study.attachments.weights is not None:
            encoder.load_state_dict(safetensors.torch.load(study.attachments.weights), assign=True)
        self.settings = settings
        self.encoder = encoder.requires_grad_(settings.train == "all").eval()  # so no dropout
        _fit_out(encoder, settings)
        self._opening, self._closing = find_markers(tokenizer := study.attachments.tokenizer or "")
        self._room = settings.chunk - len(self._opening) - len(self._closing)
        self._vocabulary = load_tokenizer(tokenizer).get_vocab_size()

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        if self.settings.train != "head":
            return lambda record, dropout: Reading(self.read(corpus.subwords[record]))
        vectors = corpus.keep_vectors(self.heads.in_features)

        def recall(record: int, dropout: Dropout) -> Reading:
            if not vectors[record].any():
                vectors[record] = self.read(corpus.subwords[record]).cpu()
            return Reading(torch.tensor(vectors[record], device=self.kept_codes.device))

        return recall

    def read(self, tokens: np.ndarray) -> Tensor:
        ids, masks = self.cut(tokens)
        step = max(1, _TOKENS_AT_ONCE // ids.shape[1])
        # A long report keeps no activations, and computes them again for its gradient.
        again = len(ids) > step and torch.is_grad_enabled()
        add_up = partial(checkpoint, self._add_up, use_reentrant=False) if again else self._add_up
        sums: list = [
            add_up(*part) for part in zip(ids.split(step), masks.split(step), strict=True)
        ]
        return GAINS[self.settings.train] * standardise(torch.stack(sums).sum(dim=0))

    def _add_up(self, ids: Tensor, masks: Tensor) -> Tensor:
        # On a CPU, the fused attention's gradient is several times slower in bfloat16.
        unfused = ids.is_cpu and self.settings.precision == "bfloat16" and torch.is_grad_enabled()
        with self.mixed_precision(), sdpa_kernel(SDPBackend.MATH) if unfused else nullcontext():
            states = self.encoder(input_ids=ids, attention_mask=masks).last_hidden_state
        return masks.flatten().float() @ states[:, : ids.shape[1]].flatten(0, 1).float()

    def cut(self, tokens: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return [chunks, length] ids, and a mask of those that are not padding."""
        config, tokens = self.encoder.config, tokens[: self.max_tokens]
        chunks = np.array_split(tokens, max(1, math.ceil(len(tokens) / self._room)))
        chunks = [[*self._opening, *chunk.tolist(), *self._closing] for chunk in chunks]
        length = max(len(chunks[0]), _shortest(config))
        device, padding = self.kept_codes.device, config.pad_token_id or 0
        ids = torch.tensor([chunk + [padding] * (length - len(chunk)) for chunk in chunks])
        if not 0 <= ids.min() <= ids.max() < self.encoder.get_input_embeddings().num_embeddings:
            raise IndexError("The encoder lacks a token")  # a GPU would fail for every record
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=device)
        return ids.to(device), (torch.arange(length, device=device) < lengths[:, None]).long()

    @torch.no_grad()
    def require_sound(self) -> None:
        """Raise unless the encoder reads any chunk, and remembers nothing of those that it read."""
        # Some encoders give padding no position, so it would hide a lack of them.
        words = np.setdiff1d(np.arange(self._vocabulary), self.encoder.config.pad_token_id or 0)
        tokens = np.resize(words[::-1], self.settings.chunk)
        room = self._room
        half, whole, half_again, _, whole_again = (
            self.read(tokens[:length]) for length in (room // 2, room, room // 2, 0, room)
        )
        if not (torch.equal(half, half_again) and torch.equal(whole, whole_again)):
            raise ValueError("What it makes of one report depends on those before it")


class LowRank(Dense):
    """A frozen layer, with a trainable change of low rank (Hu and others, 2021)."""

    def add_adapter(self, rank: int) -> None:
        self.down = nn.Parameter(torch.randn(rank, self.in_features) / math.sqrt(self.in_features))
        self.up = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, input: Tensor) -> Tensor:
        outputs, narrow = super().forward(input), input.flatten(end_dim=-2) @ self.down.T
        return outputs.flatten(end_dim=-2).addmm(narrow, self.up.T).view(outputs.shape)


def _shortest(config: Any) -> int:
    """Given fewer tokens, BigBird would switch to full attention, for all later reports too."""
    if getattr(config, "attention_type", None) == "block_sparse":
        return (5 + 2 * config.num_random_blocks) * config.block_size + 1
    return 1


def _fit_out(encoder: nn.Module, settings: Transformer) -> None:
    for parent in list(encoder.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Embedding:
                layer.sparse = layer is encoder.get_input_embeddings()  # pyright: ignore[reportCallIssue]
            elif type(layer) is nn.Linear and settings.train == "lora" and name in _ADAPTED:
                setattr(parent, name, adapted := LowRank.adopt(layer))
                adapted.add_adapter(settings.rank)
            elif type(layer) is nn.Linear:
                setattr(parent, name, Dense.adopt(layer))
    if settings.train == "lora" and not any(p.requires_grad for p in encoder.parameters()):
        raise ValueError("It has no query or value layer to adapt")
