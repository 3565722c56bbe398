"""The multi-task convolutional coder (MT-CNN) of Alawad and others, 2020.

No convolution is run. Each distinct token is multiplied by the filters once, and a window's value
is a sum of those products. After the maximum, only one window of each filter has a gradient.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..study.coders import MTCNN
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Lexicon, Reader, Reading
from .layers import Dropout, multiply, standardise
from .pieces import Piece, ScaledRows, sum_rows

SEATS = 128


class ConvolutionalCoder(DeepCoder):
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
        # For each row of `filters`: its feature, and its place in the window.
        self._owners = np.repeat(np.arange(features).reshape(-1, size), settings.widths, 0).ravel()
        self._offsets = np.concatenate([np.arange(width) for width in settings.widths]).repeat(size)

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        texts = {record: self.lexicon.look_up(corpus, record) for record in records.tolist()}
        present = np.arange(self.lexicon.num_embeddings) == 0  # what a missing window meets
        for text in texts.values():
            present[text] = True
        products, places = self._multiply_tokens(present)

        lengths = np.zeros(len(present))
        vectors = self.lexicon.weight.detach()[torch.from_numpy(present)]
        lengths[present] = vectors.double().norm(dim=1).cpu()

        def read(record: int, dropout: Dropout) -> Reading:
            peaks, winners = self._search(texts[record], products, places)
            vector = dropout(standardise((peaks + self.biases).relu()), self.settings.dropout)
            return Reading(vector, partial(self._complete, winners, lengths))

        return read

    @torch.no_grad()
    def _multiply_tokens(self, present: np.ndarray) -> tuple[Tensor, Indices]:
        """Return [places × taps, filters] products, and the place of each token that is present.

        A token always has the same seat in a block of the same shape, so the others in its block
        cannot change how it is rounded.
        """
        seated = np.pad(present, (0, -len(present) % SEATS)).reshape(-1, SEATS)
        places = ((seated.cumsum(axis=0) - 1) * SEATS + np.arange(SEATS)).ravel()
        tokens = np.zeros((seated.sum(axis=0).max(), SEATS), dtype=np.int64)
        tokens.flat[places[seated.ravel()]] = np.flatnonzero(seated)
        device, products = self.filters.device, self.filters.new_empty(0)
        with self.mixed_precision():
            for number, block in enumerate(torch.from_numpy(tokens).to(device)):
                product = multiply(self.lexicon(block), self.filters)
                if number == 0:
                    products = product.new_empty(len(tokens), *product.shape)
                products[number] = product
        return products.view(-1, self.settings.filters), places

    def _search(self, tokens: Indices, products: Tensor, places: Indices) -> tuple[Tensor, Indices]:
        """Return each feature's maximum, and for each row of `filters` the token that it met."""
        widths = self.settings.widths
        firsts = places[tokens] * sum(widths)
        peaks = self.biases.new_full((len(widths), self.settings.filters), -math.inf)
        starts = torch.zeros_like(peaks, dtype=torch.int64)
        for number, width in enumerate(widths):
            if (count := len(tokens) - width + 1) > 0:
                rows = np.empty((count, width), dtype=np.int64)
                for offset in range(width):
                    rows[:, offset] = firsts[offset : offset + count] + sum(widths[:number], offset)
                bags = torch.from_numpy(rows).to(products.device)
                windows = nn.functional.embedding_bag(bags, products, mode="sum")
                # Pooling with the channels last is five times as fast as `max`.
                image = windows.view(1, count, 1, -1).permute(0, 3, 1, 2)
                peak, start = nn.functional.max_pool2d(image, (count, 1), return_indices=True)
                peaks[number], starts[number] = peak.view(-1), start.view(-1)
        met = starts.view(-1).cpu().numpy()[self._owners] + self._offsets
        return peaks.view(-1), np.append(tokens, 0).take(met, mode="clip")

    def _complete(
        self, winners: Indices, lengths: np.ndarray, found: Sequence[Piece]
    ) -> Sequence[Piece]:
        """Work out the filters' and the words' gradients. A maximum's is that of its bias."""
        *of_penalties, _, of_biases, of_head_weights, of_head_biases, _ = found
        assert isinstance(of_biases, Tensor)
        words, filters = self.lexicon.weight.detach(), self.filters.detach()
        scales = of_biases.cpu().numpy()[self._owners]
        rows = np.flatnonzero(scales)
        of_filters = ScaledRows(len(filters), rows, scales[rows], winners[rows], words, lengths)
        met, by_token = np.divmod(np.sort(winners[rows] * len(filters) + rows), len(filters))
        firsts = np.flatnonzero(np.diff(met, prepend=-1))
        of_words = sum_rows(len(words), met[firsts], filters, by_token, firsts, scales[by_token])
        return [*of_penalties, of_filters, of_biases, of_head_weights, of_head_biases, of_words]
