"""Writes the figures of a run into docs/benchmarks.md, and draws the README's chart.

    python -m benchmarks.page .benchmarks/latest.json

Each benchmark file is a section, whose heading and method are that file's docstring. A section that
the run lacks is kept, and names its own machine and versions if those were different.
"""

import ast
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.report import draw_chart, markdown, read_tables

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/loader_speed.png"
MARKER = "<!-- `make bench` writes all that follows. -->"
FIRST_FILES = [
    "defaults",
    "loader",
    "large_frames",
    "shuffle",
    "hdf5",
    "lerobot",
    "own_dataset",
    "remote",
    "cameras",
    "device",
]
CHARTED = "With default settings: four cameras in Zarr, zstd"


def introductions():
    """By file, in the page's order: the heading, and the method below it."""
    files = [ROOT / f"benchmarks/test_{name}.py" for name in FIRST_FILES]
    found = {}
    for file in dict.fromkeys([*files, *sorted(ROOT.glob("benchmarks/test_*.py"))]):
        heading, _, method = ast.get_docstring(ast.parse(file.read_text())).partition("\n")
        found[file.name] = heading.rstrip("."), method.strip()
    return found


def published(table):
    return replace(table, rows=[row for row in table.rows if not row.is_hidden])


def main(files):
    print(markdown(read_tables(files)))
    tables = [table for table in map(published, read_tables(files)) if table.rows]
    results = [r for file in files for r in json.loads(Path(file).read_text())["benchmarks"]]
    file_of = {r["group"]: Path(r["fullname"].partition("::")[0]).name for r in results}
    head, _, old = PAGE.read_text(encoding="utf-8").partition(MARKER)
    machine = markdown(tables[:1]).partition("\n")[0]
    kept = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", old, re.M | re.S))
    if (earlier := old.strip().partition("\n")[0]) != machine:
        unnamed = [heading for heading, text in kept.items() if "Measured on " not in text]
        kept |= {heading: f"{kept[heading].strip()}\n\n{earlier}" for heading in unnamed}
    parts = [head + MARKER, machine]
    for file, (heading, method) in introductions().items():
        if own := [table for table in tables if file_of.get(table.title) == file]:
            own.sort(key=lambda table: not table.rows[0].is_timed)  # speeds first
            kept[heading] = f"{method}\n\n{markdown(own).partition(machine)[2].strip()}"
        if heading in kept:
            parts.append(f"## {heading}\n\n{kept[heading].strip()}")
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    if charted := [table for table in tables if table.title == CHARTED]:
        draw_chart(charted, CHART)


if __name__ == "__main__":
    main(sys.argv[1:])
