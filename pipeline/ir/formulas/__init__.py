"""The kernel generator. An op's `formula` says how to compute one element, and formulas compose into one kernel."""

# ruff: noqa: F401 (every import is a re-export)

from pipeline.ir.formulas.index import Index, Position, flatten
from pipeline.ir.formulas.tracer import Rows, Tracer, value_type
