"""The checks that `fastpipe selfcheck` runs.

A check takes a device and returns one line on what it saw. It raises `Skipped` if it cannot run
here, and anything else if it fails.
"""


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


def expect(condition: object, failure: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(failure)
