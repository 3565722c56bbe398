"""Writes the generated records that the studies in this folder read, to `data/` beside them."""

from pathlib import Path

from epsilo.simulation.synthetic.cohorts import write_cohorts

write_cohorts(Path(__file__).parent / "data")
