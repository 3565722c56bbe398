"""What privacy costs your own PyTorch model, on scikit-learn's images of digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from epsilo.simulation import simulate


def make_model():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


images, digits = map(torch.tensor, load_digits(return_X_y=True))
records = torch.utils.data.TensorDataset(images.float(), digits)
train, test = torch.utils.data.random_split(records, [0.8, 0.2], torch.manual_seed(0))
loss = nn.CrossEntropyLoss(reduction="none")
results = simulate(make_model, loss, train, test, registries=4, epsilons=[1, 3, 8], delta=1e-5)
print(results)
results.plot().savefig("digits.png")
