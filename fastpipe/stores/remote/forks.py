"""obstore's runtime does not survive a fork: a read in the child can crash the parent."""

import os

from fastpipe.errors import StoreError
from fastpipe.support.extras import is_from

_readers: set[int] = set()  # process ids. A forked child inherits them, and a spawned one does not


def refuse_after_fork(kind: type) -> None:
    """Called before reading through an object of this class."""
    if not is_from(kind, "obstore"):
        return
    if _readers - {os.getpid()}:
        raise StoreError(
            "obstore cannot be used in a forked process once its parent has used it. Give the "
            'DataLoader multiprocessing_context="spawn", or name the store by its URL'
        )
    _readers.add(os.getpid())
