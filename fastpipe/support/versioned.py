"""The one reader of what fastpipe stores with a version number: states, reports and statistics."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

_LARGEST_FILE = 16 * 2**20


@dataclass(frozen=True)
class VersionedFormat:
    """One kind of stored dict. In each method, `where` names the record in an error message."""

    name: str | None  # the value of the record's "format" key, if it has one
    version: int  # the newest that this release reads
    description: str  # completes "... is not", as in "a report"
    advice: str  # what to do about a record that is damaged, or of another kind
    error: type[ValueError] = ValueError
    version_key: str = "version"

    def header(self) -> dict[str, Any]:
        """The keys that start a new record."""
        named = {} if self.name is None else {"format": self.name}
        return {**named, self.version_key: self.version}

    def matches(self, record: Any) -> bool:
        """Whether `record` is of this kind, in any version."""
        if not isinstance(record, Mapping) or (self.name and record.get("format") != self.name):
            return False
        version = record.get(self.version_key)
        return isinstance(version, Integral) and not isinstance(version, bool) and int(version) > 0

    def check(self, record: Any, where: object) -> int:
        """The record's version. Raises unless this release can read it."""
        if not self.matches(record):
            raise self.unrecognized(where)
        version = int(record[self.version_key])
        if version > self.version:
            raise self.error(
                f"{where} was written by a newer fastpipe (format version {version}; this release "
                f"reads up to {self.version}). Upgrade fastpipe to read it."
            )
        return version

    def load(self, path: Path, most_bytes: int | None = _LARGEST_FILE) -> dict[str, Any]:
        """The checked record in a JSON file. The limit spares reading a huge file of other data."""
        with path.open("rb") as file:
            try:
                record: dict[str, Any] = json.loads(file.read(most_bytes))
            except (ValueError, RecursionError) as error:
                raise self.unrecognized(path) from error
        self.check(record, path)
        return record

    @contextmanager
    def parsing(self, where: object) -> Iterator[None]:
        """Reports a missing or ill-typed value, met inside the block, as damage to the record."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise self.error(f"{where} is damaged ({error!r}). {self.advice}") from error

    def unrecognized(self, where: object) -> ValueError:
        return self.error(f"{where} is not {self.description}, or is damaged. {self.advice}")
