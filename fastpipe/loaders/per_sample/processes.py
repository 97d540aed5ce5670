"""Whether a dataset can be read in worker processes."""

import io
import multiprocessing
import os
import pickle
import sys
from types import FunctionType
from typing import Any

import numpy as np
import torch

from fastpipe.errors import warn


def processes_can_serve(context: Any, needed: Any) -> bool:
    """Whether workers can be started, and given the objects in `needed`."""
    if multiprocessing.current_process().daemon:
        return False
    if context is None:  # asking for the default context would fix it for the whole program
        context = multiprocessing.get_start_method(allow_none=True)
        context = context or multiprocessing.get_all_start_methods()[0]
    if (context if isinstance(context, str) else context.get_start_method()) == "fork":
        return True
    trial = _TrialPickler(io.BytesIO())
    try:
        trial.dump(needed)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        warn(
            f"Worker processes cannot be sent this dataset or its functions ({error}), so threads "
            "read it instead. Pass threads= in place of num_workers= to say that this is meant."
        )
        return False
    except RuntimeError:  # multiprocessing's locks and queues are pickled only as a worker starts
        pass
    main = getattr(sys.modules["__main__"], "__file__", None)
    return not trial.needs_main or (main is not None and os.path.exists(main))


class _TrialPickler(pickle.Pickler):
    needs_main = False  # a notebook's classes and functions cannot be imported

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type | FunctionType):
            self.needs_main |= value.__module__ == "__main__"
        return "skipped" if isinstance(value, torch.Tensor | np.ndarray) else None
