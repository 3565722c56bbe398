"""The peer of `sweeps.py`: DP-SGD with Opacus in Flower's Ray simulation, written to be fast.

Ray starts once for all runs, and has an actor for each core. Each actor keeps its records and its
hooked model between messages. A sample is sorted by length, and taken at the faster of Opacus's two
modes and the best physical batch. It is handed its tokens, labels and noise multiplier ready made.
"""

import logging
import os
import time
import warnings
from functools import cache

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from opacus import PrivacyEngine

from plain_models import PADDING
from usual_recipe import MISSING, MultiTaskLoss

WAYS = [(mode, batch) for mode in ("hooks", "ghost") for batch in (1, 2, 8)]


def cut_batches(tokens, labels, size):
    lengths = (tokens != PADDING).sum(dim=1)
    for rows in lengths.argsort().split(size):
        yield tokens[rows, : lengths[rows].max()], labels[rows]


@cache
def prepare(path, mode):
    warnings.simplefilter("ignore")
    run = torch.load(path, weights_only=False)  # written a moment ago by `sweeps.py`
    plain, loss = run["model"].train(), MultiTaskLoss(run["sizes"])
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), run["step"]),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(range(1)),
        noise_multiplier=run["noise_multiplier"],
        max_grad_norm=run["clip"],
        loss_reduction="sum",
        grad_sample_mode=mode,
        poisson_sampling=False,
    )
    return run, plain, model, optimizer, rest[0] if mode == "ghost" else lambda *x: loss(*x).sum()


def step(path, mode, batch, tokens, labels):
    _, _, model, optimizer, loss = prepare(path, mode)
    batches = list(cut_batches(tokens, labels, batch))
    for number, (inputs, targets) in enumerate(batches, start=1):
        loss(model(inputs), targets).backward()
        optimizer.signal_skip_step(number < len(batches))
        optimizer.step()
        optimizer.zero_grad()


def choose_way(path):
    """Return the fastest mode and physical batch, on one thread as in an actor."""

    def clock(way):
        tokens, labels = prepare(path, way[0])[0]["registries"][0]
        step(path, *way, tokens[:2], labels[:2])
        start = time.process_time()
        step(path, *way, tokens[:32], labels[:32])
        return time.process_time() - start

    torch.set_num_threads(1)
    return min(WAYS, key=clock)


def train(message, context):
    config = message.content["config"]
    run, plain, *_ = prepare(config["path"], config["mode"])
    plain.load_state_dict(message.content["arrays"].to_torch_state_dict())
    tokens, labels = run["registries"][context.node_config["partition-id"]]
    sample = torch.rand(len(tokens)) < config["rate"]
    empty = tokens[:1], torch.full_like(labels[:1], MISSING)  # it still gets its noise
    taken = (tokens[sample], labels[sample]) if sample.any() else empty
    step(config["path"], config["mode"], config["batch"], *taken)
    reply = {
        "arrays": ArrayRecord(plain.state_dict()),
        "metrics": MetricRecord({"num-examples": 1}),
    }
    return Message(RecordDict(reply), reply_to=message)


@torch.no_grad()
def score(run, arrays):
    (model := run["model"].eval()).load_state_dict(arrays.to_torch_state_dict())
    rights = []
    for tokens, labels in cut_batches(*run["test"], 8):
        by_task = model(tokens).split(run["sizes"], dim=1)
        rights.append(torch.stack([logits.argmax(dim=1) for logits in by_task], dim=1) == labels)
    return torch.cat(rights).float().mean().item()


def simulate(paths, way, cores):
    """Return the seconds that starting took, and each run's seconds and accuracy."""
    server, client, found, begun = ServerApp(), ClientApp(), [], time.perf_counter()
    client.train()(train)
    registries = len(torch.load(paths[0], weights_only=False)["registries"])
    logging.disable(logging.INFO)
    torch.set_num_threads(cores)  # for scoring

    def federate(grid, path, run):
        config = {"path": path, "mode": way[0], "batch": way[1], "rate": run["sampling_rate"]}
        everyone = {"min_train_nodes": registries, "min_available_nodes": registries}
        arrays = ArrayRecord(run["model"].state_dict())
        strategy = FedAvg(fraction_evaluate=0, **everyone)
        return strategy.start(grid, arrays, run["rounds"], train_config=ConfigRecord(config)).arrays

    @server.main()
    def main(grid, context):
        runs = [torch.load(path, weights_only=False) for path in paths]
        federate(grid, paths[0], runs[0] | {"rounds": 1, "sampling_rate": 0.0})  # wakes the actors
        found.append(time.perf_counter() - begun)
        for path, run in zip(paths, runs, strict=True):
            start = time.perf_counter()
            accuracy = score(run, federate(grid, path, run))
            found.append((time.perf_counter() - start, accuracy))

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": cores, "include_dashboard": False},
    }
    run_simulation(server, client, registries, backend_config=backend)
    return found[0], found[1:]
