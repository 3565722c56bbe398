"""How every command prints. Users' text is shown as text, never as markup or terminal codes."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
import typer.core

typer.core.HAS_RICH = False  # or Typer 0.20 puts backslashes in plain help

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[
    str, typer.Option(help="auto, cpu, cuda or cuda:N. `registry run` takes a list.")
]


def new_app(help: str = "", example: str = "") -> typer.Typer:
    return typer.Typer(
        help=help,
        epilog=f"Example: {example}" if example else None,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        suggest_commands=False,  # Click does
        pretty_exceptions_enable=False,  # its tracebacks show variables, which may hold records
    )


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Add the record's `local` text. It may quote a patient's, so JSON logs leave it out."""
        return f"{super().formatMessage(record)} {getattr(record, 'local', '')}".rstrip()


def log_handler(*, dated: bool = False) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s " * dated + "%(message)s", "%Y-%m-%d %H:%M:%S"))
    return handler


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def say_json(value: object) -> None:
    from pydantic_core import to_json

    print(to_json(value, indent=2, inf_nan_mode="strings", ensure_ascii=True).decode())


def say_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [[" ".join(str(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of what, done and total. It draws a bar, or in a log writes plain lines."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, last = bar.add_task("Starting", total=None), None

        def update(what: str, done: int, total: int) -> None:
            nonlocal last
            bar.update(task, description=printable(what), completed=done, total=total)
            if not console.is_terminal and last != (last := (what, 10 * done // max(total, 1))):
                console.out(f"{done / max(total, 1):4.0%} {printable(what)}", highlight=False)

        yield update
