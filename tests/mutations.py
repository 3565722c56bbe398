"""Breaks each privacy rule in turn, and checks that its tests then fail. `make mutations`.

A module is changed as it is imported, so no file is touched.
"""

import subprocess
import sys
import tomllib
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MUTATIONS = tomllib.loads((ROOT / "tests" / "mutations.toml").read_text(encoding="utf-8"))


def run_mutated(file, right, wrong, tests):
    source, get_code = (ROOT / file).read_text(encoding="utf-8"), SourceFileLoader.get_code
    if source.count(right) != 1:
        return pytest.ExitCode.USAGE_ERROR

    def get_mutated(loader, name):
        if Path(loader.path).resolve() == ROOT / file:
            return compile(source.replace(right, wrong), loader.path, "exec")
        return get_code(loader, name)

    SourceFileLoader.get_code = get_mutated
    folders = [
        str(ROOT / "tests" / folder) for folder in ("privacy", "client", "simulation/test_audit.py")
    ]
    return pytest.main([*folders, "--exitfirst", "-k", tests])


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(run_mutated(**MUTATIONS[sys.argv[1]]))
    missed = 0
    for title in MUTATIONS:
        status = subprocess.run([sys.executable, __file__, title], capture_output=True).returncode
        missed += (unnoticed := status != pytest.ExitCode.TESTS_FAILED)
        print("NOT NOTICED" if unnoticed else "noticed    ", title, flush=True)
    sys.exit(missed > 0)
