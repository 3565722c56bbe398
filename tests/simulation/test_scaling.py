"""The same seed gives the same results in one process, in several, and on Ray."""

import os
import signal
import sys
import time
from importlib.util import find_spec

import pytest

from epsilo.privacy.mechanisms import Mechanism
from epsilo.simulation import load_results, workers
from epsilo.simulation.loopback import free_address
from epsilo.study.errors import EpsiloError

from builders import make_reports, make_study

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")

OWN = {"halved": Mechanism(length=lambda norm: min(norm, 1) / 2)}
SWEEP = {"epsilons": [1, 8], "repeats": 3, "registries": 2, "mechanism": OWN, "membership": True}


def compare(first, second, folder):
    assert first.runs.drop("seconds").equals(second.runs.drop("seconds"))
    for name in first.runs["model_folder"].unique():
        models = (folder / out / "models" / name / "model.safetensors" for out in ("one", "many"))
        assert len({model.read_bytes() for model in models}) == 1


def list_workers(results):
    return {int(run.worker.split()[1]) for run in results.finished.values()}


def await_runs(folder, count):
    deadline = time.monotonic() + 240
    while len(list(folder.glob("runs/*.json"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_other_processes_share_the_runs_and_the_death_of_one_loses_none(
    run, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(workers, "WORTHWHILE", 0)
    many, killed = tmp_path / "many", []

    def progress(what, done, total):
        if done == 2 and not killed:  # this process waits, in its first run, for the other
            killed.append(True)
            await_runs(many, 2)
            os.kill(*list_workers(load_results(many)), signal.SIGTERM)

    study, reports = make_study(), make_reports(80)
    shared = run(study, reports, **SWEEP, out=many, workers=2, progress=progress)
    assert len(list_workers(shared)) == 2
    assert "A worker is lost" in caplog.text
    compare(run(study, reports, **SWEEP, out=tmp_path / "one"), shared, tmp_path)


def test_a_worker_that_grows_is_not_replaced():
    def grow(megabytes):
        vars(workers).setdefault("ballast", []).append(b"x" * megabytes * 2**20)
        time.sleep(megabytes / 300)  # its memory is checked once a second
        return os.getpid()

    with workers.ProcessPoolExecutor(1, initializer=workers._start, initargs=[os.getpid()]) as pool:
        assert len({pool.submit(grow, size).result() for size in (0, 350, 0)}) == 1


def test_without_ray_the_extra_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(EpsiloError, match="ray extra"):
        run(make_study(), make_reports(30), ray="auto", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_ray
@pytest.mark.isolated
@pytest.mark.long
def test_two_ray_nodes_give_the_local_results_though_one_dies(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on 127.0.0.1
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests would starve its workers
    import psutil
    import ray
    from ray.cluster_utils import Cluster

    study, reports, many = make_study(), make_reports(80), tmp_path / "many"
    for address, cause in (free_address(), "refused"), ("localhost", "no port"):
        with pytest.raises(EpsiloError, match=f"Cannot join.*{cause}"):
            run(study, reports, ray=address)

    small = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
    notice_soon = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head = small | {"include_dashboard": False, "_system_config": notice_soon}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        # Ray only counts GPUs, so a node can claim one that it does not have.
        second, seen = cluster.add_node(num_gpus=1, **small), set()

        def kill_the_second(what, done, total):
            seen.add(what)
            if len(seen) == 2 and second in cluster.worker_nodes:
                cluster.remove_node(second, allow_graceful=False)

        options = SWEEP | {"ray": cluster.address, "out": many, "workers": None}
        parents = set()

        def note_parents(what, done, total):
            parents.update(psutil.Process(own).ppid() for own in list_workers(load_results(many)))

        on_gpu = run(study, reports, **options | {"repeats": 1, "gpus": 0.5}, progress=note_parents)
        assert parents == {second.all_processes["raylet"][0].process.pid}
        assert not ray.is_initialized()

        options |= {"resume": True, "device": "cpu", "progress": kill_the_second}
        results = run(study, reports, **options)
        assert not cluster.worker_nodes
        assert all(results.finished[key] == own for key, own in on_gpu.finished.items())
    finally:
        cluster.shutdown()
    compare(run(study, reports, **SWEEP, out=tmp_path / "one"), results, tmp_path)
