"""A report as HTML: no script, and nothing fetched. All text goes through `_tag`."""

from html import escape

from fastpipe.diagnosis.report.outline import FigureTable, Outline
from fastpipe.support.wording import printable

# Distinct to colour-blind readers, on light and dark grounds.
_COLOURS = {"loader": "#e69f00", "copy": "#cc79a7", "launch": "#56b4e9", "compute": "#009e73"}
_OTHER_COLOUR = "#999"
_NARROWEST_LABEL = 0.12
# Scoped, and with inherited colours, so that it suits a notebook's theme and leaves it alone.
_STYLE = """
.fastpipe{font:15px/1.5 system-ui,sans-serif;max-width:52rem;overflow-wrap:anywhere}
.fastpipe h1{font-size:1.7em;margin:0 0 .2em}
.fastpipe h2{font-size:1.15em;margin:1.6em 0 .5em}
.fastpipe p{margin:.25em 0}
.fastpipe table{border-collapse:collapse;font-variant-numeric:tabular-nums}
.fastpipe th,.fastpipe td{padding:.2em 0 .2em 1.2em;text-align:right;border-bottom:1px solid #8884}
.fastpipe th{font-weight:600;overflow-wrap:normal}
.fastpipe th:first-child,.fastpipe td:first-child{padding-left:0;text-align:left}
.fastpipe details td,.fastpipe details th{text-align:left}
.fastpipe details{margin-top:1.6em}
.fastpipe ol>li{margin-bottom:1em}
.fastpipe pre{margin:.3em 0;padding:.4em .7em;border-radius:4px;background:#8882;
white-space:pre-wrap}
.fastpipe .gain{margin-left:.6em;padding:0 .5em;border:1px solid #888;border-radius:1em;
font-size:.85em;white-space:nowrap}
.fastpipe .chart{display:flex;height:2.6em;margin-bottom:.7em;border-radius:4px;overflow:hidden}
.fastpipe .chart div{color:#000;text-align:center;line-height:2.6em;white-space:nowrap;
overflow:hidden}
.fastpipe .key{display:inline-block;width:.75em;height:.75em;margin-right:.5em;border-radius:2px}
"""


def as_page(report: Outline) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"{_tag('title', f'fastpipe diagnosis: {report.headline}')}</head>"
        f'<body style="max-width:52rem;margin:2rem auto;padding:0 1rem">{as_fragment(report)}'
        "</body></html>\n"
    )


def as_fragment(report: Outline) -> str:
    keys = [f'<span class="key" style="{_paint(part.name)}"></span>' for part in report.parts]
    pieces = [
        f'<div class="fastpipe"><style>{_STYLE}</style>',
        _tag("h1", report.headline),
        _tag("p", report.reason),
        _tag("p", report.summary),
        _tag("h2", report.breakdown.title),
        _chart(report),
        _table(report.breakdown, keys),
    ]
    if report.findings:
        pieces.append("<h2>What to change</h2><ol>")
        pieces += [
            f"<li>{_tag('b', finding.title)} {_tag('span', gain, 'gain')}"
            f"{_tag('p', finding.detail)}<pre>{_code(finding.change)}</pre></li>"
            for gain, finding in report.findings
        ]
        pieces.append("</ol>")
    for table in report.tables:
        pieces += [_tag("h2", table.title), _table(table)]
    if report.notes:
        pieces += ["<h2>Notes</h2><ul>", *(_tag("li", note) for note in report.notes), "</ul>"]
    setup = _tag("summary", report.setup.title) + _table(report.setup)
    return "\n".join([*pieces, f"<details>{setup}</details></div>"])


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(printable(text))}</{name}>"


def _code(lines: str) -> str:
    return "\n".join(_tag("code", line) for line in lines.split("\n"))


def _paint(part: str) -> str:
    return f"background:{_COLOURS.get(part, _OTHER_COLOUR)}"


def _chart(report: Outline) -> str:
    bars = [
        f'<div style="width:{part.share:.2%};{_paint(part.name)}">'
        + _tag("span", f"{part.name} {part.share:.0%}" if part.share >= _NARROWEST_LABEL else "")
        + "</div>"
        for part in report.parts
    ]
    label = "Shares of a step, as listed in the table below"
    return f'<div class="chart" role="img" aria-label="{label}">{"".join(bars)}</div>'


def _table(table: FigureTable, keys: list[str] | None = None) -> str:
    lines = ["".join(_tag("th", heading) for heading in table.headings)]
    for number, (first, *others) in enumerate(table.rows):
        name = f"<td>{keys[number] if keys else ''}{_tag('span', first)}</td>"
        lines.append(name + "".join(_tag("td", cell) for cell in others))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
