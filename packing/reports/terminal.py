"""Results on a terminal. Every cell is a `Text`, so rich never reads markup in the data."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from packing.core.console import printable
from packing.reports import tables


def show(page: str, result: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160

    def write(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    def table(content: tables.Table) -> None:
        write(f"\n{content.title}", "bold")
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(content.head):
            drawn.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
        for row in content.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        console.print(drawn)

    def document(heading: str, runs: list[dict[str, Any]]) -> None:
        write(f"\n{heading}", "bold")
        parts = [
            (f"⟦{printable(run['text'])}⟧", "green") if run["target"] else (printable(run["text"]), "dim")
            for run in runs
        ]
        console.print(Text.assemble(*parts), soft_wrap=True)

    if page == "inspection":
        for source in tables.inspected_sources(result):
            document(f"Example from {tables.origin(source['example'])}. Targets are in ⟦ ⟧.", source["example"]["text"])
            for example in source["bad_examples"]:
                write(f"Bad row: {example}")
        for content in tables.inspection(result):
            table(content)
        write(f"\n{tables.headline(result)}", "bold")
        for note in result["details"]["notes"]:
            write(note)
        for warning in result["warnings"]:
            write(f"Warning: {warning}", "yellow")
    elif page == "verification":
        table(tables.verification(result))
        write("\n" + "\n".join(tables.verification_notes(result)))
    elif page == "plan":
        write("\n".join(tables.plan_notes(result)))
        for content in tables.plan(result):
            table(content)
    elif page == "cluster":
        table(tables.workers(result))
        write(f"\n{tables.cluster_note(result)}")
    elif page == "row":
        write(f"{tables.origin(result)}. Targets are in ⟦ ⟧.", "bold")
        for each in result["segments"]:
            document(f"{each['tokens']:,} tokens, {each['target_tokens']:,} targets", each["text"])
        for note in result["notes"]:
            write(note, "yellow")
    elif page == "trace":
        write(f"Step {result['step']:,}, epoch {result['epoch']}, loss {result['loss']}. Targets are in ⟦ ⟧.", "bold")
        for each in result["documents"]:
            document(f"Pack {each['pack']}, {tables.origin(each)}, {each['tokens']:,} tokens", each["text"])
    else:
        write(f"{tables.run_summary(result)}\n{result['verdict']}")
