"""The multi-task convolutional coder (MT-CNN) of Alawad and others, 2020.

No convolution is run. Each distinct token is multiplied by the filters once, and a window's value
is a sum of those products. After the maximum, only one window of each filter has a gradient.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..study.coders import MTCNN
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Lexicon, Reader
from .layers import Dropout, multiply

_SEATS = 128


class ConvolutionalCoder(DeepCoder):
    owners: Tensor
    """[taps × filters]: the feature that each row of `filters` belongs to."""

    def __init__(self, study: Study, settings: MTCNN, blueprint: Blueprint) -> None:
        features = settings.filters * len(settings.widths)
        super().__init__(study, settings, blueprint, features)
        self.settings, self.lexicon = settings, Lexicon(study, settings, blueprint)
        size, embedding = settings.filters, self.lexicon.embedding_dim
        # A tap is one place in a window of one width. Each has a row for each filter.
        taps = [
            torch.empty(width * size, embedding).uniform_(-1, 1) / math.sqrt(width * embedding)
            for width in settings.widths
        ]
        self.filters = nn.Parameter(torch.cat(taps))
        self.biases = nn.Parameter(torch.zeros(features))
        owners = np.repeat(np.arange(features).reshape(-1, size), settings.widths, axis=0)
        self.register_buffer("owners", torch.from_numpy(owners.ravel()), persistent=False)

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        texts = {record: self.lexicon.look_up(corpus, record) for record in records.tolist()}
        present = np.zeros(self.lexicon.num_embeddings, dtype=bool)
        for text in texts.values():
            present[text] = True
        products, places = self._multiply_tokens(present)

        def read(record: int, dropout: Dropout) -> Tensor:
            tokens = torch.from_numpy(texts[record]).to(places.device)
            peaks, winners = self._search(tokens, products, places[tokens])
            peaks = _Peaks.apply(self.lexicon.weight, self.filters, peaks, winners, self.owners)
            return dropout((peaks + self.biases).relu(), self.settings.dropout)

        return read

    @torch.no_grad()
    def _multiply_tokens(self, present: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return [places × taps, filters] products, and the place of each token that is present.

        A token always has the same seat in a block of the same shape, so the others in its block
        cannot change how it is rounded.
        """
        seated = np.pad(present, (0, -len(present) % _SEATS)).reshape(-1, _SEATS)
        places = ((seated.cumsum(axis=0) - 1) * _SEATS + np.arange(_SEATS)).ravel()
        tokens = np.zeros((seated.sum(axis=0).max(), _SEATS), dtype=np.int64)
        tokens.flat[places[seated.ravel()]] = np.flatnonzero(seated)
        device, products = self.filters.device, self.filters.new_empty(0)
        with self.mixed_precision():
            for number, block in enumerate(torch.from_numpy(tokens).to(device)):
                product = multiply(self.lexicon(block), self.filters)
                if number == 0:
                    products = product.new_empty(len(tokens), *product.shape)
                products[number] = product
        return products.view(-1, self.settings.filters), torch.from_numpy(places).to(device)

    def _search(self, tokens: Tensor, products: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """Return each feature's maximum, and for each row of `filters` the token that it met."""
        size, taps, first = self.settings.filters, sum(self.settings.widths), 0
        peaks, winners = [], []
        for width in self.settings.widths:
            offsets = torch.arange(width, device=tokens.device)
            if len(tokens) < width:
                peaks.append(self.biases.new_full((size,), -math.inf))
                winners.append(tokens.new_zeros(width * size))
            else:
                rows = places.unfold(0, width, 1) * taps + (offsets + first)
                windows = nn.functional.embedding_bag(rows, products, mode="sum")
                # Pooling with the channels last is five times as fast as `max`.
                image = windows[None, :, None].permute(0, 3, 1, 2)
                peak, start = nn.functional.max_pool2d(image, (len(rows), 1), return_indices=True)
                peaks.append(peak.flatten().float())
                winners.append(tokens[start.flatten() + offsets[:, None]].flatten())
            first += width
        return torch.cat(peaks), torch.cat(winners)


class _Peaks(torch.autograd.Function):
    """Gives maxima that were found without autograd their gradients, as sparse rows."""

    @staticmethod
    def forward(
        ctx: Any, embedding: Tensor, filters: Tensor, peaks: Tensor, winners: Tensor, owners: Tensor
    ) -> Tensor:
        ctx.save_for_backward(embedding, filters, winners, owners)
        return peaks.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        embedding, filters, winners, owners = ctx.saved_tensors
        by_row = gradients[0][owners]
        rows = by_row.nonzero()[:, 0]
        weights, met = by_row[rows], winners[rows]
        of_filters = embedding.index_select(0, met).mul_(weights[:, None])
        met, order = met.sort(stable=True)
        tokens, counts = met.unique_consecutive(return_counts=True)
        of_tokens = nn.functional.embedding_bag(
            rows[order],
            filters.detach(),
            counts.cumsum(dim=0) - counts,
            mode="sum",
            per_sample_weights=weights[order],
        )
        pieces = (tokens, of_tokens, embedding), (rows, of_filters, filters)
        sparse = [
            torch.sparse_coo_tensor(
                where[None], values, whole.shape, check_invariants=False, is_coalesced=True
            )
            for where, values, whole in pieces
        ]
        return *sparse, None, None, None
