"""Times a private step beside Opacus and plain PyTorch. docs/speed.md has the method."""

import argparse
import ctypes
import gc
import math
import os
import re
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn

from epsilo.client.holdings import Reports
from epsilo.models.blueprint import Noised
from epsilo.models.design import design_coder
from epsilo.models.weights import choose_device, load_weights
from epsilo.privacy.aggregation import Aggregator
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.gate import Gate
from epsilo.privacy.noise import Lattice, add_noise
from epsilo.privacy.plan import COUNTS
from epsilo.privacy.randomness import Stream, system_key
from epsilo.records.reading import read_records
from epsilo.server.descent import advance, begin
from epsilo.study.loading import load_study

from plain_models import make_plain, pad_tokens
from usual_recipe import MultiTaskLoss

BERT = "tokenizer = 'google-bert/bert-base-uncased'"
MINILM = "kind = 'transformer', encoder = 'sentence-transformers/all-MiniLM-L6-v2'"
MODELS = {
    "mtcnn": (f"kind = 'mtcnn', {BERT}", [1000, 250]),
    "hisan": (f"kind = 'hisan', {BERT}", [1000, 250]),
    "minilm": (f"{MINILM}, train = 'all'", [254, 62]),
    "lora": (f"{MINILM}, train = 'lora'", [254, 62]),
    "linear": ("", [None]),
}
STUDY = """
name = "timing"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
tasks.histology.codes = "icd-o-3-histology"
privacy = {{epsilon = 8, delta = 1e-5, noise = "local"}}
model = {{{}}}
"""
SIZES = 256, 64
SECONDS = 1.0  # for which each setting of a peer is tried


# Without this, glibc hands large tensors back at once, and the peers spend half of their time in
# page faults.
KEEP_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=20000000000"


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Contest:
    """One model on the TCGA training reports."""

    def __init__(self, options, name, length):
        self.options, self.device = options, choose_device(options.device)
        torch.set_num_threads(options.threads)
        keys = MODELS[name][0]
        keys += f", max_tokens = {length}, precision = '{options.precision}'" if length else ""
        (path := options.scratch / "study.toml").write_text(STUDY.format(keys))
        study, rng = load_study(path), np.random.default_rng(0)
        patients = read_records(options.data / "tcga-reports" / "train.parquet", study).patients
        self.reports, self.plan = Reports(study, patients, self.device), plan_study(study)
        everyone = np.arange(len(patients.grouping))  # who have one report each
        counts = {
            name: Noised(self.reports.count(name)(everyone, bound=release.bound), 0.1)
            for name, release in self.plan.by_statistic.items()
            if name in COUNTS
        }
        design = design_coder(study, counts, seed=0)
        self._update = None
        self.source = self.reports.gradients(design.blueprint)
        self.descent = begin(design, counts, self.plan, study.training, ("a",))
        self.sample, self.is_linear = rng.permutation(everyone)[:256], length is None

    def ours(self, size):
        """Return the time of a whole step: the gate with its noise, then the optimiser."""
        self._step(self.sample[:8])
        first = self._step(sample := np.sort(self.sample[:size]))
        # The first steps are slow while the heap grows, which matters only if they are short.
        return first if first > 8 else np.median([self._step(sample) for _ in range(4)][1:])

    def release(self, sample):
        parts = {"training": sample}
        gate = Gate(
            plan=self.plan, registries=1, parts=parts, mask=None, charge=lambda share: share
        )
        load_weights(self.source.model, self.descent.weights)
        return gate.release("gradients", 0, self.source)

    def _step(self, sample):
        plan, release = self.plan, self.plan.by_statistic["gradients"]
        if self.is_linear:
            self.source(sample[:0], bound=1)  # or it would reuse its last batch's features
        start = clock()
        share = self.release(sample)
        aggregator = Aggregator(plan=plan, release=release, registries=1, size=len(share))
        noised = aggregator.add_up([share], system_key)
        self.descent = advance(self.descent, noised)
        return clock() - start

    def peer(self, mode):
        """Return the time of a step of each of `SIZES`, at the peer's best physical batch."""
        best, self._update = [math.inf], None
        batches = [2, 8, 32, 64] if self.device.type == "cpu" else [32, 64, 128, 256]
        for batch in batches[-1:] if self.is_linear else batches:
            times, before = self.peer_at(mode, batch), best[0]
            best = min(best, times)
            if times[0] > 0.95 * before:
                break
        return best

    def peer_at(self, mode, batch):
        coder = self.source.model
        model = nn.Linear(*coder.words.shape) if self.is_linear else make_plain(coder)
        model.to(self.device).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer, loss = torch.optim.SGD(trained, 1e-4, 0.85), MultiTaskLoss(coder.sizes)
        if mode != "plain":
            model, optimizer, *rest = PrivacyEngine().make_private(
                module=model,
                optimizer=optimizer,
                criterion=loss,
                data_loader=torch.utils.data.DataLoader(range(256), batch_size=256),
                noise_multiplier=0 if self.is_linear else 1,
                max_grad_norm=1,
                loss_reduction="sum",
                grad_sample_mode=mode,
                poisson_sampling=False,
            )
            loss = rest[0] if mode == "ghost" else loss

        def take(inputs, targets, *, last):
            start = clock()
            with torch.autocast(
                self.device.type, torch.bfloat16, self.options.precision != "float32"
            ):
                logits = model(inputs)
            losses = loss(logits.float(), targets)
            (losses if mode == "ghost" else losses.sum()).backward()
            if mode != "plain":
                optimizer.signal_skip_step(not last)
            if last or mode != "plain":
                optimizer.step()
                optimizer.zero_grad()
            if last and self.is_linear and mode != "plain":
                total, lattice = (
                    trained[0].detach().flatten().double().cpu().numpy(),
                    Lattice(1, np.dtype("u4")),
                )
                add_noise(total, deviation=64, lattice=lattice, stream=Stream(system_key()))
            return clock() - start

        batches = self._batches(256, batch)
        take(*batches[len(batches) // 2], last=True)
        if self._update is None:  # the optimiser's cost is the same at any physical batch
            plain = take(*batches[0], last=False)
            self._update = max(0, take(*batches[0], last=True) - plain)
        # Time batches from across the lengths, and scale by the tokens in all of them.
        spent = tokens = 0
        for number in np.argsort((np.arange(len(batches)) * 0.618 + 0.5) % 1):
            spent += take(*batches[number], last=False)
            tokens += batches[number][0].numel()
            if spent > SECONDS:
                break
        wholes = [sum(inputs.numel() for inputs, _ in self._batches(size, batch)) for size in SIZES]
        return [spent * whole / tokens + self._update for whole in wholes]

    def _batches(self, size, batch):
        coder, corpus, records = self.source.model, self.reports.corpus, self.sample[:size]
        batch = min(batch, size)
        targets = torch.randint(min(coder.sizes), (batch, len(coder.sizes)), device=self.device)
        if self.is_linear:
            words = coder.weigh_words(corpus, records)[0].astype(np.float32).toarray()
            return [
                (rows, targets) for rows in torch.from_numpy(words).to(self.device).split(batch)
            ]
        by_length = records[np.argsort(np.diff(corpus.subwords.starts)[records])].reshape(-1, batch)
        return [(pad_tokens(coder, corpus, rows).to(self.device), targets) for rows in by_length]


def peak_memory(action, device):
    """Return the most MB that `action` holds beyond what was held before. It needs Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def high_water():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    action()
    return high_water() - before


def compare_memory(options):
    print("| Model | Epsilo, MB | Plain, one report at once | Plain, eight |")
    for name in options.models:
        contest = Contest(options, name, MODELS[name][1][0])
        contest.peer_at("plain", 1)  # loads the libraries
        weights = sum(parameter.nbytes for parameter in contest.source.model.parameters()) / 1e6
        sample = np.sort(contest.sample[: 256 if name == "mtcnn" else 16])
        ours = weights + peak_memory(partial(contest.release, sample), contest.device)
        plain = [peak_memory(partial(contest.peer_at, "plain", n), contest.device) for n in (1, 8)]
        print(f"| {name} | {ours:.0f} | {plain[0]:.0f} | {plain[1]:.0f} |", flush=True)


def compare_times(options):
    print("| Model | Tokens | Patients | Epsilo | Hooks | Ghost | Plain | To Opacus | To plain |")
    for name in options.models:
        for length in MODELS[name][1]:
            contest = Contest(options, name, length)
            peers = [contest.peer(mode) for mode in ("hooks", "ghost", "plain")]
            for size, hooks, ghost, plain in zip(SIZES, *peers, strict=True):
                ours = contest.ours(size)
                rates = " | ".join(f"{size / time:.1f}" for time in (ours, hooks, ghost, plain))
                ratios = f"{min(hooks, ghost) / ours:.2f} | {plain / ours:.2f}"
                print(f"| {name} | {length} | {size} | {rates} | {ratios} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--memory", action="store_true", help="compare memory instead of time")
    options = parser.parse_args()
    if not options.memory and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": KEEP_MEMORY})
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        options.scratch = Path(folder)
        (compare_memory if options.memory else compare_times)(options)
