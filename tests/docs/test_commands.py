"""Each command in the docs and in `--help` is run, or else is listed here and is parsed."""

import re
from pathlib import Path

import pytest

from .manual import COMMANDS, ROOT, blocks, parse
from .stage import HOMES, call

FOLLOWED = "epsilo", "python", "cd", "export"
NOT_RUN = {
    *("docker", "helm", "kubectl", "apptainer", "sbatch", "ssh", "make", "pip", "ray"),
    *("flower-superlink", "flower-supernode", "flwr"),
    *("alias", "cp", "install", "python3.14", "systemctl", "useradd"),  # these set up a host
}
"""Programs that need more than a folder. So does all of PowerShell."""

RUN_ELSEWHERE = {"epsilo demo": ".ci/run", "--ray": "tests/simulation/test_scaling.py"}
"""One takes a minute, and the other a cluster."""

HANDED_ON = re.compile(r'.*(?:\bepsilo |[ "](?=(?:registry|coordinator) ))([a-z](?:[^"]|".*")*)')
"""Finds the arguments that another program hands to Epsilo."""


def program(line):
    return Path(line.split()[0]).name


def is_run(line):
    return program(line) in FOLLOWED and not any(words in line for words in RUN_ELSEWHERE)


RUNNABLE = [
    block
    for block in blocks("sh")
    if any(is_run(line) and program(line) != "cd" for line in block.lines)
]


@pytest.mark.parametrize("block", RUNNABLE, ids=str)
def test_a_block_succeeds_and_writes_what_it_names(block, reader, monkeypatch):
    if side := re.search(r"^epsilo (registry|coordinator)", block.text, re.MULTILINE):
        monkeypatch.setenv("EPSILO_HOME", HOMES[side[1]])  # as the guides do at their start
    reader.follow(filter(is_run, block.lines))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example_that_succeeds(name, reader, capsys):
    assert call(f"{name} --help") == 0
    assert "Example: epsilo" in capsys.readouterr().out
    example = COMMANDS[name].epilog.removeprefix("Example: ")
    assert f"{parse(example)[0]} ".startswith(f"{name} ")
    if is_run(example) and not any(block.lines == [example] for block in RUNNABLE):
        reader.follow([example])


@pytest.mark.parametrize("block", blocks("sh", "powershell"), ids=str)
def test_what_is_not_run_is_listed_and_gives_epsilo_real_arguments(block, monkeypatch):
    monkeypatch.setenv("EPSILO_HOME", "/state/home")  # as the images do
    for line in block.lines:
        assert block.language == "powershell" or program(line) in {*FOLLOWED, *NOT_RUN}
        if program(line) == "epsilo":
            parse(line)
        elif handed_on := HANDED_ON.match(line):
            parse(f"epsilo {handed_on[1]}")


@pytest.mark.parametrize(("words", "file"), RUN_ELSEWHERE.items())
def test_what_is_left_to_another_file_is_there(words, file):
    assert words.strip("-") in (ROOT / file).read_text(encoding="utf-8")
