"""One style of progress bar."""

from typing import Any


def progress_bar(total: float | None, description: str, unit: str = "samples") -> Any:
    """A tqdm bar on stderr. It stays hidden for quick work, and if stderr is no terminal."""
    from tqdm.auto import tqdm

    return tqdm(
        total=total, desc=description, unit=f" {unit}", disable=None, delay=0.5, leave=False
    )
