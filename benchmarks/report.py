"""Turns pytest-benchmark's JSON into Markdown tables and a chart.

    pytest benchmarks --benchmark-json=results.json
    python -m benchmarks.report results.json --chart results.png > results.md

Each `benchmark.group` becomes a table. These entries of `benchmark.extra_info` shape its row:

- `label`: the row's name, in place of the test's;
- `samples`: the samples in one timed round, to show a rate in place of a time;
- `baseline`: true on the row that ratios refer to, in place of the first;
- `peer`: true on other rows that are not ours, which the chart draws in grey too;
- `columns`: `{heading: text}` for further columns;
- `against`: `{rival: our speed over its}`, for a table whose rows each have rivals of their own;
- `rivals_noise`: the `noise_of` those rivals' rounds;
- `note`: a remark;
- `alone`: true where the rows of a table are not to be compared with each other;
- `timed`: false where only the columns matter;
- `rows`: several rows in place of one, each with the entries above, a `rate` and its `noise`;
- `hidden`: true on a row that is left out of a written page.

A figure whose rounds vary much is shown with its noise, and a ratio that the noise could explain is
marked so.
"""

import argparse
import json
import math
import os
import re
import sys
import textwrap
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from statistics import mean, median, stdev

_PACKAGES = ("torch", "numpy", "zarr", "numcodecs", "pillow", "tensorstore")
_LEAST_NOISE_SHOWN = 0.05


def describe_machine():
    """What pytest-benchmark does not record itself. Goes into the JSON's `machine_info`."""
    import psutil
    import torch

    import fastpipe
    from fastpipe.support.cpus import usable_cores

    versions = {"fastpipe": fastpipe.__version__}
    for package in metadata.distributions():
        if package.name.lower() in _PACKAGES or package.name.startswith("nvidia-dali"):
            versions[package.name] = package.version
    return {
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": dict(sorted(versions.items())),
    }


def noise_of(rounds):
    """How far off their mean may be, as a share of it, with about 95% confidence. 0 if unknown."""
    if len(rounds) < 2:
        return 0
    student = 2 + 2.4 / (len(rounds) - 1) ** 0.9  # near Student's t from four rounds on
    return student * stdev(rounds) / math.sqrt(len(rounds)) / mean(rounds)


@dataclass
class Row:
    test: str
    label: str
    speed: float  # samples a second, or rounds a second where the samples were not counted
    counts_samples: bool
    is_baseline: bool
    is_peer: bool
    columns: dict
    is_timed: bool
    is_hidden: bool
    against: dict
    is_alone: bool
    noise: float
    rivals_noise: float

    @property
    def figure(self):
        if self.counts_samples:
            return _number(self.speed)
        for unit, scale in (("s", 1), ("ms", 1e3)):
            if self.speed <= scale:
                return f"{_number(scale / self.speed)} {unit}"
        return f"{_number(1e6 / self.speed)} us"


@dataclass
class Table:
    title: str
    machine: str
    rows: list

    @property
    def baseline(self):
        return next((row for row in self.rows if row.is_baseline), self.rows[0])

    def ratio(self, row):
        if row.counts_samples != self.baseline.counts_samples:
            return ""
        noise = 0 if row is self.baseline else math.hypot(row.noise, self.baseline.noise)
        return _times(row.speed / self.baseline.speed, noise)


def read_tables(files):
    """A row that is in several files gets its median."""
    tables = {}
    for file in files:
        try:
            results = json.loads(Path(file).read_text(encoding="utf-8"))
            machine = _machine(results["machine_info"])
            groups = {}
            for result in results["benchmarks"]:
                groups.setdefault(result["group"] or "Other", []).extend(_rows(result))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(
                f"{file} is not the output of `pytest --benchmark-json` ({error!r})"
            ) from error
        for title, rows in groups.items():
            for row in rows:
                runs = tables.setdefault((title, machine), {}).setdefault(row.test, [])
                runs.append(row)
    return [Table(*key, list(map(_pooled, rows.values()))) for key, rows in tables.items()]


def _pooled(runs):
    """The label is that of the middle run, and a column shows each text that a run gave."""
    middle = sorted(runs, key=lambda row: row.speed)[len(runs) // 2]
    texts = {}
    for row in runs:
        for name, text in row.columns.items():
            texts.setdefault(name, []).append(text)
    return replace(
        middle,
        speed=median(row.speed for row in runs),
        columns={name: " / ".join(dict.fromkeys(each)) for name, each in texts.items()},
    )


def markdown(tables):
    lines, machine = [], None
    for table in tables:
        if table.machine != machine:
            machine = table.machine
            lines += [f"Measured on {_escape(machine)}. Each figure is the median round.", ""]
        extra = list(dict.fromkeys(name for row in table.rows for name in row.columns))
        extra.sort(key=lambda name: name == "Note")
        units = ("Samples/s" if row.counts_samples else "Time" for row in table.rows)
        timed = [" or ".join(dict.fromkeys(units)), "Speed-up"][: 2 * table.rows[0].is_timed]
        has_rivals = any(row.against for row in table.rows)
        if has_rivals or len(table.rows) == 1 or table.rows[0].is_alone:
            timed = timed[:1]
        extra[:0] = ["Against"] * has_rivals
        lines += [
            f"### {_escape(table.title)}",
            "",
            _line(["Setup", *timed, *extra]),
            "|---|" + "---:|" * len(timed) + "---|" * len(extra),
        ]
        for row in table.rows:
            noise = math.hypot(row.noise, row.rivals_noise)
            rivals = (
                f"{name}: {replace(row, speed=row.speed / ratio).figure}, so {_times(ratio, noise)}"
                for name, ratio in row.against.items()
            )
            others = [{"Against": "; ".join(rivals), **row.columns}.get(name, "") for name in extra]
            figure = row.figure + (f" ± {row.noise:.0%}" if row.noise >= _LEAST_NOISE_SHOWN else "")
            lines.append(_line([row.label, *[figure, table.ratio(row)][: len(timed)], *others]))
        lines.append("")
    return "\n".join(lines)


def draw_chart(tables, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(table.rows) + 1 for table in tables]
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(9, 0.26 * sum(heights) + 0.3 * len(tables) + 0.5))
        figure.set_layout_engine("constrained")
        panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
        for panel, table in zip(panels, tables, strict=True):
            rows = table.rows
            colours = ["#8c8c8c" if r.is_peer or r is table.baseline else "#1f6fb2" for r in rows]
            bars = panel.barh(range(len(rows)), [row.speed for row in rows], color=colours)
            figures = [row.figure + (" samples/s" if row.counts_samples else "") for row in rows]
            texts = [f"{text}, {table.ratio(row)}" for text, row in zip(figures, rows, strict=True)]
            panel.bar_label(bars, texts, padding=4)
            panel.set_yticks(range(len(rows)), [row.label for row in rows])
            panel.set(xlim=(0, 1.6 * max(row.speed for row in rows)), xticks=[])
            panel.set_title(textwrap.fill(table.title, 60), loc="left", weight="bold", size=10)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
            panel.invert_yaxis()
        machines = dict.fromkeys(table.machine for table in tables)
        figure.supxlabel("\n".join(textwrap.fill(text, 140) for text in machines), size=7.5)
        figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="+", metavar="FILE.json")
    parser.add_argument("--chart", type=Path, help="also draw the tables to this PNG or SVG file")
    parser.add_argument("--output", type=Path, help="write the Markdown here, not to stdout")
    parser.add_argument("--only", default="", help="keep the groups whose title holds this text")
    options = parser.parse_args(arguments)
    every_table = read_tables(options.files)
    tables = [table for table in every_table if options.only.lower() in table.title.lower()]
    if not tables:
        raise SystemExit(f"No group to report. Groups: {[table.title for table in every_table]}")
    text = markdown(tables)
    for path in filter(None, (options.chart, options.output)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if options.chart:
        draw_chart(tables, options.chart)
        link = os.path.relpath(options.chart, options.output.parent if options.output else ".")
        text += f"\n![The tables above, as bars](<{Path(link).as_posix()}>)\n"
    if options.output:
        options.output.write_text(text, encoding="utf-8")
    else:
        sys.stdout.write(text)


def _rows(result):
    info = result["extra_info"]
    return [_row(result, own, f" {at}") for at, own in enumerate(info.get("rows", [info]))]


def _row(result, info, suffix):
    note = {"Note": info["note"]} if info.get("note") else {}
    return Row(
        test=result["name"] + suffix,
        label=str(info.get("label", result["name"])),
        speed=info.get("rate") or info.get("samples", 1) / result["stats"]["median"],
        counts_samples="samples" in info or "rate" in info,
        is_baseline=bool(info.get("baseline")),
        is_peer=bool(info.get("peer")),
        columns={**info.get("columns", {}), **note},
        is_timed=info.get("timed", True),
        is_hidden=bool(info.get("hidden")),
        against=info.get("against", {}),
        is_alone=bool(info.get("alone")),
        noise=info.get("noise", 0) if "rate" in info else noise_of(result["stats"].get("data", ())),
        rivals_noise=info.get("rivals_noise", 0),
    )


def _machine(info):
    """From the file alone: the report may be made on another machine than the measurement."""
    processor = info.get("cpu", {}).get("brand_raw", info["machine"])
    software = f"{info['system']}, Python {info['python_version']}"
    if "fastpipe" not in info:
        return f"{processor}; {software}; GPU and library versions not recorded"
    ours = info["fastpipe"]
    versions = ", ".join(f"{name} {version}" for name, version in ours["versions"].items())
    return (
        f"{ours['cores']} cores of {processor}, {ours['memory_bytes'] / 2**30:.0f} GiB of RAM, "
        f"{ours['gpu'] or 'no GPU'}; {software}, {versions}"
    )


def _times(ratio, noise):
    remark = ", within the noise" if abs(math.log(ratio)) < math.log1p(noise) else ""
    return (f"{ratio:.2f} x" if ratio < 10 else f"{ratio:,.0f} x") + remark


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _line(cells):
    return "| " + " | ".join(map(_escape, cells)) + " |"


def _escape(text):
    """Labels stay text. An underscore within a word is not markup, so it stays as it is."""
    return re.sub(r"[\\|*`<\[\]]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))


if __name__ == "__main__":
    main()
