"""The default coder: linear in a report's words, and in how well it fits each code's wording.

A first pass scores the codes from those two. A second adds what the first pass says about the
other codes, so that a lung suggests the histologies that lungs have.

Each parameter is multiplied by a public scale before use. Clipping and noise act on the
parameters, so a larger scale gives a weight more of each patient's bounded gradient.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor, nn

from ..records.patients import Indices
from ..study.relations import find_parents
from ..study.schema import Study
from .bags import describe_bag, normalise_bag, stress_words
from .blueprint import Blueprint
from .corpus import Corpus
from .glossary import KINDS, NO_CODE, read_glossaries
from .scores import Scores, let_abstain, new_penalties
from .weights import to_tensor

_WORD_SCALE, _DESCRIBED_BOOST = 0.7, 3.5
_CONTEXT_SCALE, _BIAS_SCALE, _EVIDENCE_SCALE = 0.4, 0.15, 0.3
_EVIDENCE_START = 2.5
_PRIOR_WEIGHT = 0.6
_CONTEXT_CODES = 128
_LEAST_PARENT = 1e-4


@dataclass(frozen=True)
class Candidates:
    """The codes of one task whose wording fits each record. Shapes start [records, best]."""

    extra: Tensor
    """A code that has no weights of its own and so needs a further column, or `NO_CODE`."""
    columns: Tensor
    """Where each match adds to the logits."""
    evidence: Tensor


@dataclass(frozen=True)
class Batch:
    """Records whose word features, of length at most one, are `words - outer(along, common)`."""

    words: Tensor
    along: Tensor
    candidates: list[Candidates]


class LinearCoder(nn.Module):
    word_scales: Tensor  # [words, codes]
    context_scales: Tensor  # [context codes + 1]
    evidence_scale: Tensor
    rarity: Tensor  # [words]
    common: Tensor  # [words]
    context_codes: Tensor
    priors: Tensor  # [codes]
    rare_priors: Tensor  # [tasks]

    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        super().__init__()
        self._buckets = np.array(list(blueprint.words), dtype=np.int64)
        self._kept = blueprint.locate_codes(study)
        self._list_sizes = [len(task.code_list.codes) for task in study.tasks.values()]
        self._parents = find_parents(study)
        self.sizes = [len(kept) for kept in self._kept]
        self.penalties = new_penalties(study.abstaining_classes)
        for name, values in self._derive_buffers(study, blueprint).items():
            self.register_buffer(name, torch.as_tensor(values).contiguous())
        self.words = nn.Parameter(torch.zeros_like(self.word_scales))
        self.context = nn.Parameter(
            self.priors.new_zeros(len(self.context_scales), len(self.priors))
        )
        start = [_EVIDENCE_START / _EVIDENCE_SCALE] * KINDS + [0.0]
        self.evidence = nn.Parameter(self.priors.new_tensor([start] * len(self.sizes)))

    def _derive_buffers(self, study: Study, blueprint: Blueprint) -> dict[str, np.ndarray]:
        """These are saved with the weights, so a saved model outlives the constants above."""
        rarity, common = describe_bag(blueprint.words, blueprint.counted)
        glossaries = zip(read_glossaries(study), self._kept, strict=True)
        profiles = csr_array(vstack([glossary.profiles[kept] for glossary, kept in glossaries]))
        described = profiles[:, self._buckets].toarray().T.astype(np.float64)
        counts = np.array([count for codes in blueprint.codes for count in codes.values()])
        context_codes = np.sort(np.argsort(-counts, kind="stable")[:_CONTEXT_CODES])
        abstaining = 0, study.abstaining_classes  # their columns follow the codes'
        described = np.pad(described, [(0, 0), abstaining])
        return {
            "word_scales": _WORD_SCALE * (1 + _DESCRIBED_BOOST * described),
            "context_scales": np.array([_CONTEXT_SCALE] * len(context_codes) + [_BIAS_SCALE]),
            "evidence_scale": np.array([_EVIDENCE_SCALE]),
            "rarity": rarity,
            "common": common,
            "context_codes": context_codes,
            "priors": np.pad(_PRIOR_WEIGHT * np.log(counts), abstaining),
            "rare_priors": np.full(len(self.sizes), _PRIOR_WEIGHT * math.log(blueprint.rare)),
        }

    def weigh_words(self, corpus: Corpus, records: Indices) -> tuple[csr_array, np.ndarray]:
        """Return a batch's `words` and `along`."""
        rarity, common = (own.cpu().numpy() for own in (self.rarity, self.common))
        return normalise_bag(stress_words(corpus, records)[:, self._buckets], rarity, common)

    def score(self, corpus: Corpus, records: Indices, *, apart: bool = False) -> list[Scores]:
        """With `apart`, no record has a say in how another's row is summed."""
        batch = self.prepare(corpus, records, *self.weigh_words(corpus, records))
        return self(replace(batch, words=batch.words.to_dense()) if apart else batch)

    def prepare(
        self, corpus: Corpus, records: Indices, words: csr_array, along: np.ndarray
    ) -> Batch:
        candidates = []
        for kept, size, matches in zip(self._kept, self._list_sizes, corpus.matches, strict=True):
            codes = matches.codes[records].astype(np.int64)
            places = np.full(size + 1, -1)  # the last is NO_CODE's
            places[kept] = np.arange(len(kept))
            is_extra = places[codes] < 0
            columns = np.where(is_extra, len(kept) + np.arange(codes.shape[1]), places[codes])
            evidence = np.dstack([matches.evidence[records], is_extra / np.float32(2)])
            extra = np.where(is_extra, codes, NO_CODE)
            arrays = extra.astype(np.int16), columns.astype(np.int32), evidence  # they are kept
            candidates.append(Candidates(*map(self.place, arrays)))
        return Batch(self.place(words), self.place(along), candidates)

    def place(self, array: np.ndarray | csr_array) -> Tensor:
        """Return `array` as a tensor on this coder's device."""
        return to_tensor(array, self.priors.device)

    def forward(self, batch: Batch) -> list[Scores]:
        return self.read(batch)[0]

    def read(self, batch: Batch) -> tuple[list[Scores], Tensor]:
        """Return the scores, and the context features that the second pass used."""
        weights = self.words * self.word_scales
        biases = self.priors + self.context[-1] * self.context_scales[-1]
        logits = (batch.words @ weights).add_(biases)
        logits.addr_(batch.along, self.common @ weights, alpha=-1)
        columns = [*self.sizes, len(self.priors) - sum(self.sizes)]
        *by_task, abstaining = logits.split(columns, dim=1)
        first = [
            self._weigh_evidence(task, own, batch.candidates[task])
            for task, own in enumerate(by_task)
        ]
        with torch.no_grad():
            opinions = [
                scores.logits.softmax(dim=1)[:, :size]
                for scores, size in zip(self._follow_parents(first), self.sizes, strict=True)
            ]
            context = torch.cat(opinions, dim=1)[:, self.context_codes]
            context = nn.functional.pad(context, (0, 1), value=1) * self.context_scales
        *changes, further = (context[:, :-1] @ self.context[:-1]).split(columns, dim=1)
        for scores, change in zip(first, changes, strict=True):
            scores.logits[:, : change.shape[1]] += change
        return let_abstain(
            self._follow_parents(first), abstaining + further, self.penalties
        ), context

    def _weigh_evidence(self, task: int, own: Tensor, candidates: Candidates) -> Scores:
        """Add to the kept codes' logits, and give the extra codes theirs."""
        extra = torch.where(candidates.extra == NO_CODE, -math.inf, self.rare_priors[task])
        fits = candidates.evidence.double() @ (self.evidence[task] * self.evidence_scale)
        kept = self.place(self._kept[task]).expand(len(own), -1)
        return Scores(
            torch.cat([kept, candidates.extra.long()], dim=1),
            torch.cat([own, extra], dim=1).scatter_add_(1, candidates.columns, fits),
        )

    def _follow_parents(self, scores: list[Scores]) -> list[Scores]:
        """Make each subsite as likely as its site allows. The site learns nothing from this."""
        scores = list(scores)
        for task, (parent, parent_codes) in self._parents.items():
            wide, narrow = scores[parent], scores[task]
            chances = wide.logits.new_full((len(wide.codes), self._list_sizes[parent]), 0)
            chances.scatter_add_(1, wide.codes.clamp(min=0), wide.logits.detach().softmax(dim=1))
            support = chances.add_(_LEAST_PARENT).log_()
            support = support.gather(1, self.place(parent_codes)[narrow.codes])
            scores[task] = Scores(narrow.codes, narrow.logits + support)
        return scores
