"""Prints a bundle's report."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from pipeline.report.tables import Table, remarks, tables
from pipeline.runtime.bundle import Bundle

SLOWEST = 10


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(table.columns):
        grid.add_column(column, justify="left" if index < table.labels else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid)


def print_report(bundle: Bundle) -> None:
    report = bundle.report
    for table in tables(report, SLOWEST):
        print_table(table)
    print()
    for remark in remarks(report):
        print(remark)
    print(f"bundle: {bundle.path} (back end {report['backend']}, verified: {report['verified']})")
