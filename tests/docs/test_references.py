"""Whatever a page names is there: commands, links, files, targets, scripts and Python's names."""

import pkgutil
import re

import pytest

from .manual import COMMANDS, PAGES, ROOT, find_command, list_anchors, list_blocks, read_prose

FILE = re.compile(
    r"(?<![\w/.-])((?:\.ci|benchmarks|deploy|examples|tests)/[\w/.*-]*"
    r"|[\w/]+\.(?:py|yaml)|constraints\.txt)"
)


def list_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]


def list_code(page):
    """Return the page's inline code, and then its commands."""
    shell = (block for block in list_blocks(page) if block.language in ("sh", "powershell"))
    return list_spans(page) + [line for block in shell for line in block.lines]


def each(pattern, read=list_code):
    """Run a test for each page and each different thing that the pattern finds there."""
    found = (
        (page, own) for page in PAGES for text in read(page) for own in re.findall(pattern, text)
    )
    cases = [pytest.param(*case, id=f"{case[0].name}: {case[1]}") for case in dict.fromkeys(found)]
    assert cases, pattern
    return pytest.mark.parametrize(("page", "named"), cases)


@each(r"^(?:epsilo|registry|coordinator) .*", list_spans)
def test_a_command_in_prose_has_those_options(page, named):
    name, words = find_command(f"epsilo {named.removeprefix('epsilo ')}")
    options = {own for p in COMMANDS[name].params for own in (*p.opts, *p.secondary_opts)}
    assert {word for word in words if word.startswith("--")} <= {*options, "--help"}


@each(r"\]\((?!https?:)(.*?)\)", lambda page: [read_prose(page)])
def test_a_link_leads_to_its_file_and_heading(page, named):
    file, _, anchor = named.partition("#")
    target = page.parent / file if file else page
    assert target.exists()
    assert not anchor or anchor in list_anchors(target.read_text(encoding="utf-8"))


@each(FILE)
def test_a_file_is_in_the_repository(page, named):
    places = [named] if "/" in named else ["[a-z]*/" * depth + named for depth in range(4)]
    assert any(any(ROOT.glob(place)) for place in places)


@each(r"^make ([a-z-]+)")
def test_a_target_is_in_the_makefile(page, named):
    assert f"\n{named}:" in (ROOT / "Makefile").read_text(encoding="utf-8")


@each(r"""["'](?:\.|epsilo)\[(\w+)\]""")
def test_an_extra_is_in_the_project(page, named):
    assert f"\n{named} = [" in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


@each(r"^epsilo(?:\.\w+){2,}")
def test_a_python_name_can_be_imported(page, named):
    assert pkgutil.resolve_name(named)


@each(r"^python \S+\.py .*|^--part .*", list_spans)
def test_a_script_has_those_options_and_parts(page, named):
    """They need the public data sets, so only their source is read."""
    spans = list_spans(page)
    calls = (span for span in spans[: spans.index(named) + 1] if span.startswith("python "))
    source = (ROOT / [*calls][-1].split()[1]).read_text(encoding="utf-8")
    for option in re.findall(r"--[\w-]+", named):
        assert f'add_argument("{option}"' in source
    for part in re.findall(r"--parts? ([a-z_]+)", named):
        assert f"def {part}(" in source or f'"{part}"' in source
