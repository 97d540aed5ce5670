"""Telling that a local file has been written again. Unpacking an archive can set its mtime."""

import os
import sys
from typing import NamedTuple

from fastpipe.stores.local import win32


class Stamp(NamedTuple):
    size: int
    modified: int
    inode: int
    changed: int  # the ctime, which an archive cannot set

    @classmethod
    def of(cls, file: str | int) -> "Stamp":
        """For a path or a descriptor."""
        status = os.stat(file)
        changed = status.st_ctime_ns
        if sys.platform == "win32":  # where that is the time of creation
            changed = win32.change_time(file) or changed
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, changed)

    @property
    def version(self) -> str:
        """To compare across runs, between which FUSE may change the inode."""
        return f"{self.size} {self.modified} {self.changed}"

    def is_same_file(self, other: "Stamp") -> bool:
        """A swap changes both inode and ctime. chmod changes one, and FUSE may change the other."""
        return self[:2] == other[:2] and (
            self.inode == other.inode or self.changed == other.changed
        )
