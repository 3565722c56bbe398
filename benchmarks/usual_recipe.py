"""The peer for accuracy: the usual recipe, as a Flower and Opacus user would write it.

Each registry trains a multi-task linear head on hashed words with Opacus's DP-SGD (Poisson
sampling, ghost clipping), and Flower's FedAvg averages the heads. The PRV accountant holds each
registry's whole run to epsilon at delta 1e-5. In the peer's favor, its label lists (with rare
labels dropped), its FedAvg weights and its tuning are not charged to the budget.

Tuned at each epsilon, a setting or two at a time, on a fifth of the TCGA training reports:

    rounds          10 to 80
    local steps     1 to 10 a round, at sampling rates of 0.1 to 1 (1 to 2 local epochs)
    optimizer       SGD with momentum 0 to 0.9; Adam
    learning rate   about half to twice the chosen one
    clipping norm   0.1 to 1.5
    features        512 to 8,192 buckets; counts to a power of 0.5 to 1, signed or not; any token,
                    or only words of at least 3 or 4 letters
    labels          those of at least 1 to 80 patients
    also            a bias; a weight of 0.5 to 1.5 on laterality

Binary presence, keeping stop words and adding word pairs were tried at epsilon 3, and lost. No
schedule was clearly better than one step a round on all of a registry's patients, so the sampling
rate is 1.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import numpy as np
import polars as pl
import torch
from flwr.server.strategy.aggregate import aggregate
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from sklearn.feature_extraction.text import HashingVectorizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DELTA = 1e-5
ROUNDS = 60
MOMENTUM = 0.5
CLIPPING_NORM = 0.1
BUCKETS = 4096
MISSING = -1


@dataclass(frozen=True)
class Settings:
    learning_rate: float  # on the summed gradient, so that it carries over to more patients
    count_power: float  # below 1, damps repeated words
    min_patients: int  # a rarer label's weights would be mostly noise


TUNED = {
    1: Settings(learning_rate=0.085, count_power=1.0, min_patients=65),
    3: Settings(learning_rate=0.22, count_power=0.75, min_patients=30),
    8: Settings(learning_rate=0.54, count_power=0.75, min_patients=10),
}


class MultiTaskLoss(nn.Module):
    """Each patient's cross-entropy, summed over the tasks for which they have a label."""

    def __init__(self, sizes: list[int]):
        super().__init__()
        self.sizes = sizes
        self.reduction = "sum"  # Opacus checks this, then clips and sums the patients itself

    def forward(self, logits, targets):  # (patients, labels of all tasks), (patients, tasks)
        return sum(
            nn.functional.cross_entropy(scores, target, ignore_index=MISSING, reduction="none")
            for scores, target in zip(logits.split(self.sizes, dim=1), targets.T, strict=True)
        )


class Registry:
    """What a Flower client would hold. Its momentum lasts from round to round."""

    def __init__(self, data: TensorDataset, sizes: list[int], learning_rate: float, noise: float):
        self.head = nn.Linear(BUCKETS, sum(sizes), bias=False)
        self.model, self.optimizer, self.loss, self.loader = PrivacyEngine().make_private(
            module=self.head,
            optimizer=torch.optim.SGD(self.head.parameters(), learning_rate, MOMENTUM),
            criterion=MultiTaskLoss(sizes),
            data_loader=DataLoader(data, batch_size=len(data)),
            noise_multiplier=noise,
            max_grad_norm=CLIPPING_NORM,
            loss_reduction="sum",
            grad_sample_mode="ghost",
        )

    def fit(self, weights: np.ndarray) -> tuple[list[np.ndarray], int]:
        self.head.load_state_dict({"weight": torch.from_numpy(weights)})
        for features, targets in self.loader:
            self.optimizer.zero_grad()
            self.loss(self.model(features), targets).backward()
            self.optimizer.step()
        return [self.head.weight.detach().numpy().copy()], len(self.loader.dataset)


def hash_words(texts: Sequence[str], count_power: float) -> torch.Tensor:  # (texts, buckets)
    counts = HashingVectorizer(
        n_features=BUCKETS, token_pattern="[a-z]{4,}", stop_words="english", norm=None
    ).transform(texts)
    counts.data = np.sign(counts.data) * np.abs(counts.data) ** count_power
    return nn.functional.normalize(torch.from_numpy(counts.astype(np.float32).toarray()))


def common_labels(column: pl.Series, min_patients: int) -> list[str]:
    """The labels of at least `min_patients` patients or, failing that, the most common."""
    counts = dict(column.drop_nulls().value_counts().rows())
    floor = min(min_patients, max(counts.values()))
    return sorted(label for label, count in counts.items() if count >= floor)


def train_and_predict(
    train: pl.DataFrame, texts: Sequence[str], tasks: Sequence[str], epsilon: float, seed: int
) -> dict[str, list[str]]:
    """Train on one report a patient, and return each task's predicted label for each text."""
    if epsilon not in TUNED:
        raise ValueError(f"The usual recipe is not tuned for epsilon {epsilon}: use {list(TUNED)}.")
    settings = TUNED[epsilon]
    torch.manual_seed(seed)
    labels = {task: common_labels(train[task], settings.min_patients) for task in tasks}
    sizes = [len(names) for names in labels.values()]
    noise = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=1.0,
        steps=ROUNDS,
        accountant="prv",
        epsilon_tolerance=0.001,
    )

    registries = []
    for records in train.sort("registry", maintain_order=True).partition_by("registry"):
        targets = [
            [labels[task].index(label) if label in labels[task] else MISSING for label in column]
            for task, column in records.select(tasks).to_dict().items()
        ]
        features = hash_words(records["text"], settings.count_power)
        data = TensorDataset(features, torch.tensor(targets).T)
        registries.append(Registry(data, sizes, settings.learning_rate, noise))

    weights = np.zeros((sum(sizes), BUCKETS), dtype=np.float32)
    for _ in range(ROUNDS):
        [weights] = aggregate([registry.fit(weights) for registry in registries])

    logits = hash_words(texts, settings.count_power) @ torch.from_numpy(weights).T
    return {
        task: [labels[task][index] for index in scores.argmax(dim=1).tolist()]
        for task, scores in zip(tasks, logits.split(sizes, dim=1), strict=True)
    }
