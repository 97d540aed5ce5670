"""obstore's runtime does not survive a fork: a read in the child can crash the parent."""

import os

from fastpipe.errors import StoreError

_readers: set[int] = set()  # process ids. A forked child inherits them, and a spawned one does not


def is_obstore(kind: type) -> bool:
    return any(base.__module__.startswith("obstore") for base in kind.__mro__)


def refuse_after_fork(kind: type) -> None:
    """Called before reading through an object of this class."""
    if not is_obstore(kind):
        return
    if _readers - {os.getpid()}:
        raise StoreError(
            "obstore cannot be used in a forked process once its parent has used it. Give the "
            'DataLoader multiprocessing_context="spawn", or name the store by its URL'
        )
    _readers.add(os.getpid())
