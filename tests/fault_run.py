"""Kills a federation's processes at random while it trains, and cuts one off. `make faults`."""

import argparse
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from epsilo.server.studies import OPEN, find_named, wait
from epsilo.server.submission import submit
from epsilo.simulation.loopback import COORDINATOR, LoopbackFederation

from builders import make_reports, make_study
from federations import add, events, until
from relays import Relay


def run_faults(folder, *, kills, seed, registries="abc"):
    """Return how often each process was killed, and how many releases were compared."""
    rng, killed = random.Random(seed), Counter()
    with LoopbackFederation(folder) as federation, Relay(federation.hub["address"]) as relay:
        options = defaultdict(tuple, {registries[0]: ("--address", relay.address)})
        for number, name in enumerate(registries):
            home = federation.enrol(name, *options[name])
            home.set_policy(auto_approve=8)
            add(home, make_reports(40, seed=number))
        homes, spent = federation.homes.values(), [0] * len(registries)
        submit(federation.hub, make_study(training={"rounds": 10 * kills + 30}))

        def await_progress():
            heads = [home.log.head() for home in homes]
            until(lambda: federation.check() or heads != [h.log.head() for h in homes], 300)

        for number in range(kills):
            if number == kills // 2:
                await_progress()
                relay.partition()
                time.sleep(5)
                relay.heal()
            if number == kills // 2 or rng.random() < 0.8:
                await_progress()
                time.sleep(rng.uniform(0, 0.05))
            else:  # perhaps while the last victim is still starting
                time.sleep(rng.uniform(0, 0.1))
            assert find_named(federation.hub, "trial").state in OPEN
            federation.kill(victim := rng.choice([COORDINATOR, *registries]))
            killed[victim] += 1
            before, spent = spent, [home.budget().epsilon_spent for home in homes]
            assert all(now >= then for now, then in zip(spent, before, strict=True))
            federation.start(victim, *options[victim])
        wait(federation.hub, "trial", timeout=600)
    assert all(2.999 < home.budget().epsilon_spent <= 3 for home in homes)
    payloads = list_payloads(federation)
    assert len(payloads) == len(registries) * (10 * kills + 30 + 4)
    assert all(len(shares) == 1 for shares in payloads.values())
    return killed, len(payloads)


def list_payloads(federation):
    """Return the digests that either side's log has for each registry's each release."""
    payloads = defaultdict(set)
    for name, home in federation.homes.items():
        for entry in events(home, "released"):
            payloads[name, entry["statistic"], entry["round"]].add(entry["share"])
    for entry in events(federation.hub, "reply"):
        if share := entry["answer"]["share"]:
            payloads[entry["registry"], entry["statistic"], entry["number"]].add(share)
    return payloads


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        killed, releases = run_faults(Path(folder), **vars(parser.parse_args()))
    print(f"Finished after these kills and a partition: {dict(killed)}")
    print(f"Each of {releases:,} releases had one payload, and no ledger fell.")
