"""Write the demo's corpus: the documented functions of Python's own library, one to a row."""

import ast
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def documented_functions() -> Iterator[str]:
    """Yield the source of each function with a docstring, in the library's top-level modules."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = file.read_text(encoding="utf-8", errors="replace")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                yield textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"text": list(documented_functions())})
    pq.write_table(table, out, row_group_size=256)
    print(f"Wrote {len(table):,} functions to {out}")
