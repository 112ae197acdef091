"""Showing the commands' results on standard output."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from packing.core.console import printable
from packing.reports import summaries, tables
from packing.reports.tables import Result

_PIPE_WIDTH = 160  # rich would fold tables at 80 columns when the output is no terminal


def show(page: str, result: Result) -> None:
    """Print a result. `page` is its `Shown.page`."""
    _VIEWS[page](_Printer(), result)


class _Printer:
    """Prints everything as a `Text` without control characters, so that no data is read as markup or escape codes."""

    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)
        if not self.console.is_terminal:
            self.console.width = _PIPE_WIDTH

    def print_text(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def print_table(self, table: tables.Table) -> None:
        self.print_text(f"\n{table.title}", "bold")
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(table.head):
            drawn.add_column(Text(printable(name)), justify="left" if index == 0 else "right", overflow="fold")
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        self.console.print(drawn)

    def print_document(self, heading: str, runs: list[Result]) -> None:
        """Print the runs that `decode_runs` has made, with the targets in brackets."""
        self.print_text(f"\n{heading}", "bold")
        document = Text()
        for run in runs:
            if run["target"]:
                document.append(f"⟦{printable(run['text'])}⟧", "green")
            else:
                document.append(printable(run["text"]), "dim")
        self.console.print(document, soft_wrap=True)


def _show_inspection(printer: _Printer, result: Result) -> None:
    training_sources = len(result["details"]["sources"])
    for place, source in enumerate(summaries.inspected_sources(result)):
        example = source["example"]
        title = "Example" if place < training_sources else "Evaluation example"
        heading = f"{title} from {summaries.describe_origin(example)}. Targets are in ⟦ ⟧."
        printer.print_document(heading, example["text"])
        for bad_row in source["bad_examples"]:
            printer.print_text(f"Bad row: {bad_row}")
    for table in tables.inspection_tables(result):
        printer.print_table(table)
    printer.print_text(f"\n{summaries.summarise_epoch(result)}", "bold")
    for note in result["details"]["notes"]:
        printer.print_text(note)
    for warning in result["warnings"]:
        printer.print_text(f"Warning: {warning}", "yellow")


def _show_row(printer: _Printer, result: Result) -> None:
    printer.print_text(f"{summaries.describe_origin(result)}. Targets are in ⟦ ⟧.", "bold")
    for segment in result["segments"]:
        printer.print_document(f"{segment['tokens']:,} tokens, {segment['target_tokens']:,} targets", segment["text"])
    for note in result["notes"]:
        printer.print_text(note, "yellow")


def _show_verification(printer: _Printer, result: Result) -> None:
    printer.print_table(tables.verification_table(result))
    printer.print_text("\n" + "\n".join(summaries.describe_verification(result)))


def _show_cluster_check(printer: _Printer, result: Result) -> None:
    printer.print_table(tables.workers_table(result))
    printer.print_text(f"\n{summaries.describe_cluster_check(result)}")


def _show_plan(printer: _Printer, result: Result) -> None:
    printer.print_text("\n".join(summaries.describe_plan(result)))
    for table in tables.plan_tables(result):
        printer.print_table(table)


def _show_trace(printer: _Printer, result: Result) -> None:
    headline = f"Step {result['step']:,}, epoch {result['epoch']}, loss {result['loss']}. Targets are in ⟦ ⟧."
    printer.print_text(headline, "bold")
    for document in result["documents"]:
        heading = f"Pack {document['pack']}, {summaries.describe_origin(document)}, {document['tokens']:,} tokens"
        printer.print_document(heading, document["text"])


def _show_report(printer: _Printer, result: Result) -> None:
    printer.print_text(f"{summaries.describe_run(result)}\n{result['verdict']}")


def _show_scores(printer: _Printer, result: Result) -> None:
    printer.print_table(tables.scores_table(result))


_VIEWS: dict[str, Callable[[_Printer, Result], None]] = {
    "inspection": _show_inspection,
    "row": _show_row,
    "verification": _show_verification,
    "cluster": _show_cluster_check,
    "plan": _show_plan,
    "trace": _show_trace,
    "report": _show_report,
    "scores": _show_scores,
}
