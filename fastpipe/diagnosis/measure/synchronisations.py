"""Finds the calls that make the host wait for the device, and the user's lines that make them."""

import linecache
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastpipe.diagnosis.measure.measurements import UPLOAD, Synchronisation

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPTIMIZERS = _TORCH + "optim" + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TORCH_LIBRARIES = ("torch.amp", "torch.distributions")  # each has a remedy of its own
_OURS = os.path.dirname(__file__) + os.sep
_METHODS = ("item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "unique", "equal")
_CALLS = {name: f".{name}()" for name in (*_METHODS, "allclose", "argwhere", "bincount")} | {
    "__bool__": "bool()",
    "__float__": "float()",
    "__int__": "int()",
    "__index__": "a tensor as an index",
    "__array__": "numpy.asarray()",
    "__repr__": "printing a tensor",
    "__format__": "printing a tensor",
}
# Calls that may copy from the host, each with the place of its source among the arguments.
_UPLOADS = dict.fromkeys(("to", "cuda", "type_as", "tensor", "as_tensor", "asarray"), 0) | {
    "copy_": 1,
    "new_tensor": 1,
}


def find_synchronisations(
    work: Callable[[], None], steps: int, device: torch.device
) -> list[Synchronisation]:
    """On a CPU, these are the calls that would wait on a GPU."""
    with _Listener(device) as listener:
        work()
    return [
        Synchronisation(call, _short(file), line, _source(file, line), count / steps)
        for (call, file, line), count in listener.calls.items()
    ]


class _Listener(TorchFunctionMode):
    """Unlike a dispatch mode, this also sees `.tolist()`, `.cpu()` and `.numpy()`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._after_cpu: tuple[str, int] | None = None
        self.calls: Counter[tuple[str, str, int]] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        call = self._waiting_call(name, args, kwargs)
        if call is None and self._is_blocking_upload(name, args, kwargs, result):
            call = UPLOAD
        if call and (found := _users_line(sys._getframe(1), self._device)):
            place, library = found
            if place != self._after_cpu or call == ".cpu()":  # `.cpu().numpy()` waits once
                self.calls[(f"{call} inside {library}" if library else call, *place)] += 1
            self._after_cpu = place if call == ".cpu()" else None
        return result

    def _is_blocking_upload(
        self, name: str, args: tuple[Any, ...], kwargs: Any, result: Any
    ) -> bool:
        """A blocking copy to the device waits for all the work that was queued before it."""
        if name not in _UPLOADS or self._device.type == "cpu" or not self._is_on_device(result):
            return False
        source = args[_UPLOADS[name] :][:1]
        if kwargs.get("non_blocking") or any(flag is True for flag in args[1 + _UPLOADS[name] :]):
            return False
        return any(not isinstance(it, torch.Tensor) or it.device.type == "cpu" for it in source)

    def _waiting_call(self, name: str, args: tuple[Any, ...], kwargs: Any) -> str | None:
        if not args or not self._is_on_device(args[0]):
            return None
        if name == "__getitem__":
            index = args[1] if isinstance(args[1], tuple) else args[1:]
            masked = any(self._is_on_device(part) and part.dtype == torch.bool for part in index)
            return "mask indexing" if masked else None
        if name == "to" and self._device.type != "cpu" and not kwargs.get("non_blocking"):
            targets = (*args[1:2], kwargs.get("device"))
            to_host = any(isinstance(it, str | torch.device) and str(it) == "cpu" for it in targets)
            return ".cpu()" if to_host else None
        return _CALLS.get(name)

    def _is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self._device.type


def _users_line(
    frame: FrameType | None, device: torch.device
) -> tuple[tuple[str, int], str] | None:
    """The line, and the library through which it makes the call, if any."""
    library, installed = "", None
    while frame is not None and not (file := frame.f_code.co_filename).startswith(_OURS):
        module = str(frame.f_globals.get("__name__"))
        if device.type == "cpu" and file.startswith(_OPTIMIZERS):
            return None  # an optimiser reads its step counts, which are never on a GPU
        if file.startswith(_TORCH):
            library = library or next(filter(module.startswith, _TORCH_LIBRARIES), "")
        elif file.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in file:
            installed = installed or ((file, frame.f_lineno), library)
            library = library or module.partition(".")[0]
        else:
            return (file, frame.f_lineno), library
        frame = frame.f_back
    return installed  # the step itself is in an installed package


def _short(file: str) -> str:
    """Reports get shared, so they name no home folder."""
    path = Path(file)
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd()).as_posix()
    return Path(*path.parts[-2:]).as_posix()


def _source(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()[:200]
