"""A linkage file gives each laboratory's accession its registry patient, tumor and labels."""

from pathlib import Path

import polars as pl

from ..study.errors import EpsiloError
from ..study.files import name_place
from ..study.names import column_key
from ..study.pieces import Rejection, Wanted
from ..study.tables import read_whole
from .identifiers import normalise
from .mapping import Mapping


class Linkage:
    def __init__(self, path: Path, mapping: Mapping) -> None:
        accession, laboratory = (mapping.own_names(n)[0] for n in ("accession", "laboratory"))
        table = read_whole(Wanted(path, [accession], [laboratory], everything=True))
        self.path, self.altered = path, table.altered
        self._columns = table.columns.rename(column_key)
        self._by_laboratory = laboratory in table.columns
        self._laboratories: dict[tuple[str, str], str] = {}
        self._positions: dict[tuple[str, str], int] = {}
        for position, key in enumerate(self._keys(table.columns, accession, laboratory)):
            first = self._positions.setdefault(key, position) if key[0] else position
            if first != position and self._columns.row(first) != self._columns.row(position):
                raise EpsiloError(
                    f"{name_place(path, table.rows[position])}: Accession "
                    f"{table.columns[accession][position]!r} has other values in row "
                    f"{table.rows[first]}. Keep one, or tell them apart in a 'laboratory' column."
                )

    def _keys(self, rows: pl.DataFrame, accession: str, laboratory: str) -> list[tuple[str, str]]:
        laboratories = normalise(rows[laboratory]) if self._by_laboratory else [""] * len(rows)
        return list(zip(normalise(rows[accession]), laboratories, strict=True))

    def join(
        self, path: Path, reports: pl.DataFrame, lines: pl.Series, rejected: list[Rejection]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """Return the reports with the file's columns, and which are linked. Reject the others."""
        keys, positions = self._keys(reports, "accession", "laboratory"), []
        for line, key, (accession, laboratory) in zip(
            lines, keys, reports.select("accession", "laboratory").iter_rows(), strict=True
        ):
            positions.append(self._positions.get(key))
            if positions[-1] is None:
                reason = "is not in the linkage file, so the record is left out"
                rejected.append(Rejection(str(path), line, "OBR-3", accession[:80], reason))
            # Laboratories number their own specimens, so these may be two people's.
            elif (
                first := self._laboratories.setdefault(key, laboratory)
            ) != laboratory and not key[1]:
                raise EpsiloError(
                    f"{path}, line {line}: Laboratories {first!r} and {laboratory!r} both use "
                    f"accession {accession!r}. Add a 'laboratory' column to {self.path}."
                )
        found = pl.Series(positions, dtype=pl.Int64)
        links = self._columns.select(pl.all().gather(found))
        # The laboratory's patient number is never offered: one person may have several.
        own = reports.drop("patient_id").rename(column_key)
        links = links.drop(name for name in own.columns if name != "date" and name in links)
        return own.with_columns(links), found.is_not_null()
