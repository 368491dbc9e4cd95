"""Results that print as tables, and progress."""

from numfmt.reporting.progress import Advance, Progress, Stage, stages
from numfmt.reporting.results import Parts, Printable, Record, Report, Rows
from numfmt.reporting.tables import Table, number, printable

__all__ = [
    "Advance",
    "Parts",
    "Printable",
    "Progress",
    "Record",
    "Report",
    "Rows",
    "Stage",
    "Table",
    "number",
    "printable",
    "stages",
]
