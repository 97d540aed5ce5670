"""`fastpipe compare a.json b.json`: why one run is slower than another."""

import argparse

from fastpipe.diagnosis.report.comparison import compare
from fastpipe.diagnosis.report.result import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help='a report from diagnose(...).save("a.json")')
    parser.add_argument("b", help="another")


def run(arguments: argparse.Namespace) -> int:
    print(compare(Report.load(arguments.a), Report.load(arguments.b), (arguments.a, arguments.b)))
    return 0
