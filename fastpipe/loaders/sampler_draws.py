"""Makes a user's sampler or loader draw an epoch's order again, when that epoch is resumed."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fastpipe.loaders.generators import Generators

_OWN_ATTRIBUTES = 3  # the depth of a list, its holders and their attributes: no dataset's insides


@contextmanager
def repeating_draws(
    holders: list[Any], rank: int, saved: dict[str, Any] | None, key: int | None = None
) -> Iterator[Callable[[], dict[str, Any] | None]]:
    """Begin a pass inside this. Call what it gives once the first batch is drawn, and save that.

    What is saved is the state that each generator had before, if the batch drew from it. The global
    generators are the training loop's, so they take their `saved` states only inside the context.
    Another rank's states are passed over, or every rank would draw that rank's samples.

    A `key` seeds the global generators inside the context, so that all ranks draw alike.
    """
    generators = Generators(holders, _OWN_ATTRIBUTES)
    with ExitStack() as stack:
        if key is not None:
            shared = Generators(None)
            stack.enter_context(shared.put_back())
            shared.seed(key)
        if saved and saved["rank"] == rank:
            stack.enter_context(Generators(None).put_back())
            generators.load_json({name: _unpacked(text) for name, text in saved["states"].items()})
        before = generators.as_json()

        def to_save() -> dict[str, Any] | None:
            now = generators.as_json()
            states = {name: _packed(text) for name, text in before.items() if text != now[name]}
            return {"rank": rank, "states": states} if states else None

        yield to_save


def _packed(text: str) -> str:
    return b64encode(zlib.compress(text.encode(), 1)).decode()


def _unpacked(text: str) -> str:
    return zlib.decompress(b64decode(text)).decode()
