"""A mechanism, a strategy and a model. Install them with `pip install ./examples/plugins`."""

import numpy as np
from torch import nn

from epsilo.privacy.mechanisms import Mechanism
from epsilo.protocol.flower import Array, ArrayRecord, strategy

# Like automatic clipping, but a tiny gradient stays tiny.
PSAC = Mechanism(length=lambda norm: norm / (norm + 0.1 / (norm + 0.1)))


class ClippedMean(strategy.FedAvg):
    """No registry's update counts for more than `slack` times the median's length."""

    def __init__(self, slack=1.5):
        super().__init__(min_train_nodes=1, min_available_nodes=1)
        self.slack = slack

    def configure_train(self, server_round, arrays, config, grid):
        self.start = arrays["weights"].numpy()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        updates = np.array([r.content["arrays"]["weights"].numpy() for r in replies]) - self.start
        lengths = np.linalg.norm(updates, axis=1) + 1e-12
        factors = np.minimum(1, self.slack * np.median(lengths) / lengths)
        return ArrayRecord({"weights": Array(self.start + factors @ updates / len(updates))}), None


class MeanOfWords(nn.Module):
    def __init__(self, vocabulary, width=64):
        super().__init__()
        self.words = nn.EmbeddingBag(vocabulary, width)
        self.scale = nn.LayerNorm(width, elementwise_affine=False)

    def forward(self, tokens):
        return self.scale(self.words(tokens))
