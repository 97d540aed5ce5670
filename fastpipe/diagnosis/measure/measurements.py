"""What a diagnosis measures. Plain values, stored as they are in a saved report."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

# Student's t at 95% for 1, 2, ... degrees of freedom; beyond these it is close to the last.
_STUDENT = (12.7, 4.3, 3.2, 2.8, 2.6, 2.4, 2.4, 2.3, 2.3, 2.2)
_MOST_STANDARD_ERRORS = 4.3  # two blocks would otherwise never support any verdict

UPLOAD = "a blocking copy to the device"  # the `call` of a Synchronisation

Setting = str | bool | int | float | None


@dataclass(frozen=True)
class Timing:
    """The mean seconds a step took in one experiment, give or take `noise`."""

    seconds: float
    noise: float = 0.0
    steps: int = 0
    fastest: float = 0.0  # seconds a step in the fastest block; 0 with fewer than four blocks

    @classmethod
    def of_blocks(cls, blocks: Sequence[tuple[float, int]]) -> "Timing":
        """From the seconds and steps of each timed block. One block's noise is its whole time."""
        steps = sum(count for _, count in blocks)
        mean = sum(seconds for seconds, _ in blocks) / steps
        if len(blocks) == 1:
            return cls(mean, mean, steps)
        means = [seconds / count for seconds, count in blocks]
        errors = min(_STUDENT[min(len(blocks) - 1, len(_STUDENT)) - 1], _MOST_STANDARD_ERRORS)
        noise = errors * statistics.stdev(means) / math.sqrt(len(blocks))
        return cls(mean, noise, steps, min(means) if len(blocks) >= 4 else 0.0)


@dataclass(frozen=True)
class Trace:
    """The profiler's view of the replayed step. Every figure is per step."""

    seconds: float  # slower than the step really is, since it is being profiled
    operations: float
    # CUDA: the time some kernel was running. CPU: the time in operations, less their fixed cost.
    busy: float | None
    compiled: bool = False
    optimizer: str | None = None
    optimizer_fused: bool = False
    optimizer_operations: float = 0.0
    optimizer_seconds: float = 0.0


@dataclass(frozen=True)
class Synchronisation:
    """A call that makes the host wait for the device."""

    call: str
    file: str
    line: int
    source: str
    per_step: float


@dataclass(frozen=True)
class ModuleTime:
    """Seconds per step in a module, its children included."""

    name: str
    kind: str
    parameters: int
    forward: float
    backward: float
    frozen: bool = False  # has weights that never change, and no gradient passes through it
    is_first: bool = False  # nothing that is trained comes before it
    is_root: bool = False  # its name, "model", may be a child's too

    def is_inside(self, outer: "ModuleTime") -> bool:
        return self is not outer and (outer.is_root or self.name.startswith(outer.name + "."))


def outermost(modules: Iterable[ModuleTime]) -> list[ModuleTime]:
    listed = list(modules)
    return [it for it in listed if not any(map(it.is_inside, listed))]


@dataclass(frozen=True)
class LargerBatch:
    """The replayed step on a batch repeated `factor` times."""

    factor: int
    timing: Timing


@dataclass(frozen=True)
class BatchValue:
    """One tensor or array of a batch."""

    name: str
    shape: list[int]
    dtype: str
    device: str
    pinned: bool
    bytes: int


@dataclass(frozen=True)
class Setup:
    """What was being run, and on what."""

    batch: list[BatchValue] = field(default_factory=list)
    loader: dict[str, Setting] = field(default_factory=dict)
    model: dict[str, Setting] = field(default_factory=dict)
    machine: dict[str, Setting] = field(default_factory=dict)
    versions: dict[str, Setting] = field(default_factory=dict)
    flags: dict[str, Setting] = field(default_factory=dict)
    environment: dict[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurements:
    """Everything that the verdict and the findings are drawn from. None means not measured."""

    device: str
    real: Timing | None  # the loader and the step, as in training; includes `restart`
    host_replay: Timing  # the step on batches already loaded
    device_replay: Timing | None = None  # the same, already copied to the device
    loader_alone: Timing | None = None  # includes `restart`
    contended: Timing | None = None  # replay, while the loader makes a batch a step beside it
    waiting: float = 0.0  # seconds a step that the real loop spent inside the loader
    restart: float = 0.0  # the cost of starting an epoch, shared among its steps
    trace: Trace | None = None
    synchronisations: list[Synchronisation] = field(default_factory=list)
    modules: list[ModuleTime] = field(default_factory=list)
    larger_batches: list[LargerBatch] = field(default_factory=list)
    batch_size: int | None = None
    free_memory: int | None = None  # on `device`
    other_gpu_processes: int = 0
    crowded: bool = False  # other processes left the step fewer cores than it has threads
    batch_refused_on_device: bool = False
    setup: Setup = field(default_factory=Setup)
    larger_batch_failed: bool = False  # the step raised an error on a larger batch

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def step(self) -> Timing:
        """The step alone, without loading or copying."""
        return self.device_replay or self.host_replay
