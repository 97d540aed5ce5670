"""One piece of advice."""

from dataclasses import dataclass

# Below this speed-up, advice is not worth a reader's time.
WORTHWHILE = 1.05
NON_BLOCKING_MOVE = "tensor = tensor.to(device, non_blocking=True)  # for each tensor of the batch"


@dataclass(frozen=True)
class Finding:
    """What was seen, and the lines to change. `gain` is the most that the change could give."""

    name: str
    title: str
    detail: str
    change: str  # code or a command, in which `...` stands for the arguments that stay
    gain: float | None = None  # None where it was not measured
