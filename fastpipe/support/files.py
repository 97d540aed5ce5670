"""Local files: telling a path from a URL, and replacing a file safely."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FileBytes(bytes):
    """A file's contents, with its path for error messages."""

    path: str


def local_path(path: str | os.PathLike[str]) -> str | None:
    """The path as text, or None for a URL. `os.fspath` would make cloudpathlib download that."""
    return None if "://" in str(path) else os.fsdecode(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if all goes well."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
