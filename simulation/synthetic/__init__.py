"""Invented pathology reports, for trying Epsilo without any patient's data."""

from .files import write_reports, write_study
from .reports import generate_batches, generate_reports
from .vocabulary import describe_codes

__all__ = ["describe_codes", "generate_batches", "generate_reports", "write_reports", "write_study"]
