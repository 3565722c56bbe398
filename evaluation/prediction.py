"""Codes new reports with a trained model."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs

from ..models.corpus import Corpus
from ..models.glossary import NO_CODE
from ..models.linear import LinearCoder
from ..models.quality import NOT_ASSESSED
from ..models.saved import Model
from ..models.tabulation import Tabulation
from ..records.drafts import scratch_folder
from ..records.filling import describe_tumors, fill_items
from ..records.intake import FILE, ROW
from ..records.mapping import Mapping
from ..records.patients import INAPPLICABLE, Indices
from ..records.sources import Files, Source, as_source
from ..records.threads import map_ahead
from ..records.unlabelled import Unlabelled, list_required, read_unlabelled
from ..records.writing import require_table_name, write_table
from ..study.errors import EpsiloError
from ..study.files import format_suffix
from ..study.names import column_key
from ..study.pieces import split_by_size
from ..study.relations import find_screen
from .assessment import decide
from .choices import choose, require_reports
from .explanation import EXPLAINED, write_explanations
from .panel import Panel
from .tables import look_up

_IDENTIFIERS = ("record", "tumor", "accession")
_STATUSES = pl.Series(["review", "auto"])

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Coded:
    records: int
    automatic: int
    """Those that need no review of any code."""
    by_task: dict[str, int]
    """Those that need none of one task's."""


@dataclass(frozen=True)
class Predictor:
    model: Model

    def predict(self, records: Iterable[str | None] | pl.DataFrame) -> pl.DataFrame:
        """Return one row for each text, or for each row of a frame with the study's inputs.

        A patient's events give one row, which starts with the patient. docs/service.md and
        docs/kinds.md list the columns.
        """
        data = self.model.study.data
        if isinstance(records, str):
            raise EpsiloError("Give a list of texts, even for one report.")
        if not isinstance(records, pl.DataFrame):
            records = pl.Series(data.text, records, pl.String).to_frame()
        named = [
            own
            for own in records
            if data.events and column_key(own.name) == column_key(data.patient)
        ]
        identifiers = pl.DataFrame([own.cast(pl.String) for own in named])
        read = read_unlabelled(records, data, identifiers, "The records")
        return pl.DataFrame([*read.identifiers, *self._conclude(read)])

    def _conclude(self, read: Unlabelled) -> pl.DataFrame:
        model, study, count = self.model, self.model.study, len(read.texts)
        if read.rejected:
            first, *_ = unused = read.rejected
            _logger.warning(f"{len(unused):,} values count as missing. The first is at {first}.")
        corpus = Corpus(study, read.texts, inputs=read.inputs)
        if isinstance(model.coder, Tabulation):
            columns = look_up(study, model.coder, read.inputs, count)
        elif study.family == "class":
            columns = self._code(corpus)
        else:
            panel, records = Panel(study, model.blueprint), np.arange(count)
            wordless = pl.Series(corpus.find_wordless(records))
            found = panel.publish(panel.conclude(model.coder, corpus, records))
            columns = [column.set(wordless, None) for column in found]
        if len({column.name for column in columns}) < len(columns):
            raise EpsiloError(f"{study.name}: A task is named like another's column. Rename it.")
        return pl.DataFrame(columns).with_columns(model_sha256=pl.lit(model.sha256))

    def _code(self, corpus: Corpus) -> list[pl.Series]:
        model, study = self.model, self.model.study
        choices = choose(model.coder, corpus)
        confidences, automatic = decide(model.assessment, choices.chances)
        confidences[:, : len(study.tasks)][choices.codes < 0] = np.nan
        confidences[(choices.codes == NO_CODE).all(axis=1)] = np.nan
        if screen := find_screen(study):  # codes are absent as surely as the record is negative
            out = (choices.codes == INAPPLICABLE).any(axis=1)
            automatic[out] = automatic[out, screen.task, None]
            confidences[out, -1] = confidences[out, screen.task]

        def judge(name: str, field: int) -> list[pl.Series]:
            rounded = confidences[:, field].round(4)
            return [
                pl.Series(f"{name}_confidence", rounded, nan_to_null=True),
                _STATUSES.gather(automatic[:, field].astype(np.int8)).alias(f"{name}_status"),
            ]

        columns = []
        for number, name in enumerate(study.tasks):
            others = [self._spell(name, own) for own in choices.runners_up[:, number].T]
            listed = pl.concat_str(map(pl.lit, others), separator="; ", ignore_nulls=True)
            columns += [
                self._spell(name, choices.codes[:, number]),
                *judge(name, number),
                listed.replace("", None).alias(f"{name}_runners_up"),
            ]
        return pl.select(*columns, *judge("record", -1)).get_columns()

    def _spell(self, task: str, codes: Indices) -> pl.Series:
        return self._spellings[task].gather(np.maximum(codes, -1))

    @cached_property
    def _spellings(self) -> dict[str, pl.Series]:
        tasks = self.model.study.tasks
        return {name: pl.Series(name, [*tasks[name].code_list.codes, None]) for name in tasks}

    def explain(self, texts: Iterable[str], out: str | Path) -> None:
        """Write a page that highlights the words behind each code."""
        require_reports(self.model.study, "An explanation")
        reports = pl.Series(values=texts, dtype=pl.String).fill_null("")
        write_explanations(self.model, reports, self.predict(reports), [], Path(out))

    def predict_file(
        self,
        files: Files,
        out: str | Path,
        *,
        explain: str | Path | None = None,
        explained: int = EXPLAINED,
        replace: bool = False,
        only_auto: bool = False,
    ) -> Coded:
        """Write the identifiers and codes of each record in `files`, in order.

        An `out` that ends in `.xml` is a copy of one NAACCR XML file with the codes filled in. An
        item that has a value keeps it, unless `replace`. `explain` is a page for the first records.
        """
        source, out = as_source(files), Path(out)
        _require_apart(source, out, None if explain is None else Path(explain))
        is_xml, mapping = format_suffix(out) == ".xml", source.mapping or Mapping()
        if is_xml or explain is not None:
            require_reports(self.model.study, "XML output" if is_xml else "--explain")
        if not is_xml:
            require_table_name(out)
        elif [format_suffix(path) for path in source.files] != [".xml"]:
            raise EpsiloError(
                f"{out}: XML is a copy of one NAACCR XML file. Give one, or write .csv."
            )
        tumors = describe_tumors(self.model.study, mapping, out, only_auto) if is_xml else None
        # Files may have different identifiers, so the header is known only once all are read.
        with scratch_folder(out.absolute().parent) as folder:
            spool = _Spool(folder, 0 if explain is None else explained)
            # A deep coder keeps every core busy by itself.
            through = map_ahead if isinstance(self.model.coder, LinearCoder) else map
            for read, coded in through(lambda own: (own, self._conclude(own)), self._read(source)):
                spool.add(read.texts, read.identifiers, coded)
            if tumors is None:
                write_table(spool.read(), out)
            else:
                filled = (tumor for piece in spool.read() for tumor in tumors(piece))
                if kept := fill_items(source.files[0], out, filled, replace=replace):
                    _logger.warning(
                        f"{kept:,} items keep the values they had. --replace-codes changes them."
                    )
            if explain is not None:
                texts, coded = spool.read_first()
                names = list(spool.identifiers)
                write_explanations(self.model, texts, coded, names, Path(explain), source.progress)
        self._warn_of_abstention()
        source.warn_of_skipped()
        if spool.wordless and self.model.study.data.is_text_only:
            text = self.model.study.data.text
            _logger.warning(
                f"{spool.wordless:,} records have no words under {text!r}, so no codes."
            )
        by_task = {task: spool.automatic[task] for task in self.model.study.tasks}
        return Coded(spool.records, spool.automatic["record"], by_task)

    def _warn_of_abstention(self) -> None:
        if self.model.study.family != "class":
            return None
        if (assessment := self.model.assessment) is None:
            return _logger.warning(NOT_ASSESSED)
        for name, own in assessment.tasks.items():
            if own.reason:
                _logger.warning(f"For {name}, nothing is coded automatically. {own.reason}")

    def _read(self, source: Source) -> Iterator[Unlabelled]:
        study, data = self.model.study, self.model.study.data
        taken = {column_key(name) for name in (*study.tasks, data.text)}
        further = () if data.events else _IDENTIFIERS
        identifiers = {column_key(name): name for name in (data.patient, *further)}
        inputs = {column_key(name): name for name in data.inputs}
        names = [inputs.get(key, name) for key, name in identifiers.items() if key not in taken]
        is_named = (
            len(source.files) > 1
            and not data.events
            and "file" not in {*taken, *identifiers, *inputs}
        )
        required = [] if data.events else list_required(data)
        tables = source.read(required, [*names, *data.inputs], training=False)
        # A folder may hold a file for each report, and a patient's rows may be in any of them.
        groups = split_by_size(tables, lambda t: 2**14 + int(t.columns.estimated_size()))
        for several in [list(tables)] if data.events or data.cases else groups:
            pieces = []
            for table in several:
                marks = table.rows.alias(ROW), pl.lit(table.name).alias(FILE)
                pieces.append(table.columns.with_columns(marks))
                for rejection in table.rejected:
                    _logger.warning(rejection)
            joined = pl.concat(pieces, how="diagonal")
            kept = [joined[name] for name in names if name in joined]
            kept += [joined[FILE].alias("file")] if is_named else []
            yield read_unlabelled(joined, data, pl.DataFrame(kept), source)


def _require_apart(source: Source, out: Path, page: Path | None) -> None:
    if page is not None and page.suffix.lower() not in (".html", ".htm"):
        raise EpsiloError(f"{page}: Give the page a name that ends in .html.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in source.files):
        raise EpsiloError(f"{out}: This is a file of reports. Choose another name for the codes.")


class _Spool:
    """Coded records on disk, and the texts of the first few."""

    def __init__(self, folder: Path, first: int) -> None:
        self._folder, self._first, self._pieces = folder, first, 0
        self._texts = pl.Series(dtype=pl.String)
        self.identifiers: dict[str, None] = {}
        self.records = self.wordless = 0
        self.automatic = Counter[str]()

    def add(self, texts: pl.Series, identifiers: pl.DataFrame, coded: pl.DataFrame) -> None:
        self._texts.append(texts.head(self._first - len(self._texts)).alias(""))
        pl.DataFrame([*identifiers, *coded]).write_ipc(self._folder / str(self._pieces))
        self._pieces += 1
        self.identifiers |= dict.fromkeys(identifiers.columns)
        self.records += len(coded)
        for column in coded.select(cs.ends_with("_status") & cs.string()):
            self.automatic[column.name.removesuffix("_status")] += int((column == "auto").sum())
        self.wordless += coded.get_column(
            "record_confidence", default=coded.to_series()
        ).null_count()

    def read(self) -> Iterator[pl.DataFrame]:
        names = sorted(self.identifiers, key=lambda name: name == "file")
        header = pl.DataFrame(schema=dict.fromkeys(names, pl.String))
        for number in range(self._pieces):
            piece = pl.read_ipc((self._folder / str(number)).read_bytes())
            yield pl.concat([header, piece], how="diagonal")

    def read_first(self) -> tuple[pl.Series, pl.DataFrame]:
        pieces, wanted = [], len(self._texts)
        for piece in self.read():
            pieces.append(piece.head(wanted))
            if not (wanted := wanted - len(pieces[-1])):
                break
        return self._texts, pl.concat(pieces)
