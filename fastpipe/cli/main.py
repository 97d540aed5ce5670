"""Chooses the subcommand. Each is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from fastpipe import __version__
from fastpipe.support.wording import printable_lines

COMMANDS = {
    "bench": "time ChunkLoader beside a naive DataLoader",
    "inspect": "describe data in any format, and what it costs to read",
    "selfcheck": "check and time this machine's device",
    "compare": "list the differences between two diagnose reports",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="fastpipe", description="Keep a GPU fed.")
    parser.add_argument("--version", action="version", version=f"fastpipe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # the others would import torch for nothing
            import_module(f"fastpipe.cli.{name}").add_arguments(subparser)
    arguments = parser.parse_args(words)
    try:
        return int(import_module(f"fastpipe.cli.{arguments.command}").run(arguments))
    except (OSError, ValueError, ImportError) as error:
        print(f"fastpipe {arguments.command}: {printable_lines(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
