"""One piece of advice."""

from dataclasses import dataclass

# Below this speed-up, advice is not worth a reader's time.
WORTHWHILE = 1.05


@dataclass(frozen=True)
class Finding:
    """What was seen, and the line to change. `gain` is the most that the change could give."""

    name: str
    title: str
    detail: str
    change: str
    gain: float | None = None  # None where it was not measured
