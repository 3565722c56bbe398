"""The docs and the commands' own examples, read as they stand."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from typer.main import get_command

from epsilo.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = get_command(app)

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    def __str__(self):
        return self.place

    @property
    def lines(self):
        """Its shell commands, each on one line and with no comment."""
        joined = re.sub(r"[\\`]\n *", "", self.text)
        bare = re.sub(r"(^| )#.*", "", joined, flags=re.MULTILINE)
        return [line.strip() for line in re.split(r"\n|&&", bare) if line.strip()]


def read_prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def list_anchors(markdown):
    """Return the headings' anchors, as GitHub spells them."""
    headings = _HEADING.findall(_FENCED.sub("", markdown))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in _FENCED.finditer(text):
        yield Block(f"{page.name}#{list_anchors(text[: found.start()])[-1]}", *found.groups())


def list_commands(command=CLI, name="epsilo"):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from list_commands(inner, f"{name} {word}")


BLOCKS = [block for page in PAGES for block in list_blocks(page)]
COMMANDS = dict(list_commands())


def blocks(*languages):
    return [block for block in BLOCKS if block.language in languages]


def find_command(line):
    """Return the name of the command that a line calls, and the words that follow it."""
    name, *words = shlex.split(line)
    while words and hasattr(COMMANDS[name], "commands") and not words[0].startswith("-"):
        name += f" {words.pop(0)}"
        assert name in COMMANDS, f"There is no command `{name}`."
    return name, words


def parse(line):
    """Return a command's name and parameters, or raise as it would for bad ones. Nothing runs."""
    name, words = find_command(line)
    return name, COMMANDS[name].make_context(name, words).params
