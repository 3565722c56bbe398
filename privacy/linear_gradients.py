"""The linear coder's clipped sum, with no gradient formed for any one patient.

A record's gradient is the outer product of its features and its residuals. So the squared norm of
a patient's is a sum, over the pairs of their records, of products of dot products.

Everything is float64, and weights are held to `_LARGEST_WEIGHT`. A patient's gradient is then a
smooth function of their records, and the rounding that other patients cause cannot show in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..models.corpus import Corpus
from ..models.linear import Batch, LinearCoder
from ..models.weights import count_weights
from ..records.patients import Indices, Patients
from .clipping import FIXED, Clipper, Rule
from .noise import Vector

_LARGEST_WEIGHT = 1e3
_MOST_PAIRED = 32  # records; a patient with more gets an explicit gradient
_PAIRS_AT_ONCE = 4096
# Overlaps are stored in float32. By Cauchy-Schwarz that can cost the squared norm of a patient
# with n records at most 6e-8 * n times the sum of their records' own, so we add back more.
_ROUNDING = 2e-7


@dataclass(frozen=True)
class _Pairs:
    """Each record with itself and with the later records of its patient."""

    first: Tensor
    second: Tensor
    weights: Tensor
    overlaps: Tensor
    """[pairs, codes]: the dot product of the two records' word features, under a code's scales."""


@dataclass(frozen=True)
class _Block:
    patients: int
    owners: Tensor
    shares: Tensor
    """[records, 1]: one over the number of the patient's records."""
    labels: Tensor
    batch: Batch
    transposed: Tensor
    pairs: _Pairs | None


class LinearGradients:
    def __init__(self, model: LinearCoder, corpus: Corpus, patients: Patients) -> None:
        self.model = model
        self._corpus = corpus
        self._patients = patients
        self._sample = np.empty(0, dtype=np.int64)
        self._blocks: list[_Block] = []

    @torch.no_grad()
    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        for parameter in self.model.parameters():
            parameter.nan_to_num_().clamp_(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        if not np.array_equal(patients, self._sample):
            self._blocks = [self._prepare(group) for group in self._divide(patients)]
            self._sample = patients
        total = self.model.priors.new_zeros(count_weights(self.model))
        clipper = Clipper(bound, rule)
        for block in self._blocks:
            total += self._sum_block(block, clipper)
        return clipper.finish(total.cpu().numpy())

    def _sum_block(self, block: _Block, clipper: Clipper) -> Tensor:
        model, batch = self.model, block.batch
        scores, context = model.read(batch)
        by_task = [s.residuals(labels) for s, labels in zip(scores, block.labels.T, strict=True)]
        own = [task[:, :size] for task, size in zip(by_task, model.sizes, strict=True)]
        if model.penalties is not None:
            own += [task[:, -1:] for task in by_task]
        residuals = torch.cat(own, dim=1).mul_(block.shares)
        fits = [
            (task.gather(1, matched.columns)[..., None] * matched.evidence).sum(dim=1)
            for task, matched in zip(by_task, batch.candidates, strict=True)
        ]
        by_record = torch.cat(fits, dim=1) * (block.shares * model.evidence_scale)
        evidence = by_record.new_zeros(block.patients, by_record.shape[1])
        evidence.index_add_(0, block.owners, by_record)

        if (pairs := block.pairs) is None:
            gradient = self._sum_gradients(block, residuals, context, evidence)
            return gradient * clipper.factors(gradient.norm())
        contexts = (context[pairs.first] * context[pairs.second]).sum(dim=1, keepdim=True)
        products = residuals[pairs.first].mul_(residuals[pairs.second])
        by_pair = products.mul_(pairs.overlaps + contexts).sum(dim=1) * pairs.weights
        squares = evidence.square().sum(dim=1).index_add_(0, block.owners[pairs.first], by_pair)
        factors = clipper.factors(squares.sqrt())[:, None]
        residuals *= factors[block.owners]
        return self._sum_gradients(block, residuals, context, evidence * factors)

    def _sum_gradients(
        self, block: _Block, residuals: Tensor, context: Tensor, evidence: Tensor
    ) -> Tensor:
        words = block.transposed @ residuals
        words.addr_(self.model.common, block.batch.along @ residuals, alpha=-1)
        pieces = words.mul_(self.model.word_scales), context.T @ residuals, evidence.sum(dim=0)
        of_penalties = residuals.new_zeros(residuals.shape[1] - sum(self.model.sizes))
        return torch.cat([of_penalties, *(piece.flatten() for piece in pieces)])

    def _divide(self, patients: Indices) -> Iterator[Indices]:
        sizes = self._patients.grouping.sizes[patients]
        paired = sizes <= _MOST_PAIRED
        yield from patients[~paired][:, None]
        blocks = np.cumsum(sizes[paired] * (sizes[paired] + 1) // 2) // _PAIRS_AT_ONCE
        if paired.any():
            yield from np.split(patients[paired], np.flatnonzero(np.diff(blocks)) + 1)

    def _prepare(self, patients: Indices) -> _Block:
        grouping, place = self._patients.grouping, self.model.place
        records, sizes = grouping.records_of(patients), grouping.sizes[patients]
        owners = np.repeat(np.arange(len(patients)), sizes)
        words, along = self.model.weigh_words(self._corpus, records)
        batch = self.model.prepare(self._corpus, records, words, along)
        return _Block(
            patients=len(patients),
            owners=place(owners),
            shares=place(1 / sizes[owners, None]),
            labels=place(self._patients.labels[records]),
            batch=batch,
            transposed=place(csr_array(words.T)),
            pairs=self._pair(words, batch, sizes) if sizes.max() <= _MOST_PAIRED else None,
        )

    def _pair(self, words: csr_array, batch: Batch, sizes: Indices) -> _Pairs:
        place, common = self.model.place, self.model.common
        records = np.arange(sizes.sum())
        partners = np.repeat(np.cumsum(sizes), sizes) - records
        first = np.repeat(records, partners)
        second = first + np.arange(len(first)) - np.repeat(np.cumsum(partners) - partners, partners)
        weights = np.where(first == second, 1 + _ROUNDING * np.repeat(sizes, sizes)[first], 2)

        squares = self.model.word_scales.square()
        overlaps = place(csr_array(words[first].multiply(words[second]))) @ squares
        i, j, along = place(first), place(second), batch.along[:, None]
        crossed = batch.words @ (common[:, None] * squares)
        overlaps -= along[j] * crossed[i] + along[i] * crossed[j]
        overlaps += along[i] * along[j] * (common.square() @ squares)
        return _Pairs(i, j, place(weights), overlaps.float())
