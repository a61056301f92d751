"""Prints a bundle's report."""

import sys

from pipeline.bundle.bundle import PAGE_FILE, Bundle
from pipeline.report.tables import Table, latency_table, op_table, remarks, verification_table

SLOWEST = 10


def _plain(table: Table) -> str:
    """Returns one line for each row, however long, with no colour or box drawing."""
    widths = [max(map(len, column)) for column in zip(table.columns, *table.rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < table.labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in [table.columns, ["-" * width for width in widths], *table.rows]
    ]
    return "\n".join(["", table.title, *lines]).replace("µs", "us")


def print_table(table: Table) -> None:
    if not sys.stdout.isatty():
        return print(_plain(table))
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    console = Console(markup=False, highlight=False, emoji=False)
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(table.columns):
        grid.add_column(column, justify="left" if index < table.labels else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid)


def print_report(bundle: Bundle) -> None:
    report = bundle.report
    if report.verification and report.verification.cases:
        print_table(verification_table(report.verification, report.backend))
    if report.profile:
        print_table(latency_table(report.profile))
        print_table(op_table(report.profile, SLOWEST))
    print()
    for remark in remarks(report):
        print(remark)
    print(f"report: {bundle.path / PAGE_FILE}")
    print(f"bundle: {bundle.path} (back end {report.backend}, verified: {report.verified})")
