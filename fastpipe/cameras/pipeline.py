"""MultiCameraPipeline: decodes, augments and normalises every camera of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils.data import default_collate

from fastpipe.batches.nested import Path
from fastpipe.cameras.backends.dali_backend import DaliBackend, KeptGraphs
from fastpipe.cameras.backends.dali_graph import import_dali
from fastpipe.cameras.backends.native_backend import NativeBackend
from fastpipe.cameras.backends.torch_backend import TorchBackend
from fastpipe.cameras.batch_work import BatchWork, CameraPlan, LargestBatch
from fastpipe.cameras.input.names import parse_cameras, parse_follow
from fastpipe.cameras.plan import state as saved
from fastpipe.cameras.plan.jobs import Backend
from fastpipe.cameras.plan.settings import Settings, SettingsTable
from fastpipe.device import Allocate, DeviceLike
from fastpipe.device.buffers import BufferPool
from fastpipe.device.streams import streams_for
from fastpipe.device.transfer import Transfer
from fastpipe.loaders.preloaded.loader import PreloadedLoader
from fastpipe.loaders.seeds import Seed
from fastpipe.loaders.stage import Pass
from fastpipe.loaders.wrappers.ahead import Feed
from fastpipe.loaders.wrappers.wrapper import Wrapper, layers_of
from fastpipe.support.arguments import one_of, whole_number
from fastpipe.support.cpus import usable_cores

_T = TypeVar("_T")
PerCamera: TypeAlias = _T | Mapping[Any, _T | None] | None
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_THREADS = 16
_MOST_INLINE_PIXELS = 2**15  # a smaller batch takes less time to make than to pass between threads


class MultiCameraPipeline(Wrapper):
    """Yields a loader's batches on the device, with every camera ready for the model.

    Each camera becomes (B, [T,] C, H, W), holding `(x / white - mean) / std`. Other values pass
    through. The steps are: decode, resize, pad, crop, flip, rotate, jitter, normalise. Every
    argument from `resize` to `max_value` also takes a dict by camera name or glob, such as
    `{"wrist*": 84}`.

    Args:
        loader: any iterable of batches: dicts or tuples, nested in any way.
        cameras: names, globs or tuple positions. A nested name is "obs/cam0", or just "cam0".
        resize: (height, width), or the side of a square.
        fit: how a frame meets `resize`: "stretch"; "cover", which fills that size and cuts the rest
            off evenly; or "contain", which pads with black.
        padding: black pixels added on each side before the crop.
        crop: (height, width), or the side of a square. Random in training, otherwise central.
        resized_crop: the (least, most) share of the frame's area that a random region has. The
            region is scaled to the size of `crop`, or else of the frame. With `crop` and no
            `resize`, it is cut from each original, whatever its size.
        flip: the chance of a horizontal flip; True is one half.
        vflip: likewise, of a vertical one.
        rot90: turn square results by none to three quarter turns.
        rotate: the most degrees to turn by either way, or (least, most) degrees anticlockwise.
        jitter: one strength for brightness, contrast and saturation, or (brightness, contrast,
            saturation[, hue]), or a dict with those names.
        per_frame: draw for each frame, instead of once for each sample and camera.
        mean: one value, or one for each channel, on the scale of 0 to 1, or else in levels.
        std: likewise.
        layout: the axes of one frame: "HWC", "CHW", "HW", "encoded" or "auto".
        bgr: the frames are stored as BGR. The result is always RGB.
        channels: 1 makes frames grey and 3 makes them RGB. Both drop a fourth channel, which 4
            keeps. None keeps raw frames as they are, and decodes image files to RGB.
        max_value: the value of white in frames that are not 8-bit. For floats, None is 1 or 255,
            as their values show.
        follow: masks and depth maps, each with the camera whose geometry it takes, such as
            `{"depth": "rgb"}`. They keep their values, type and order of axes.
        train: False turns off everything random.
        stack: put all cameras under this name, as one (B, cameras, [T,] C, H, W) tensor.
        dtype: torch.float32, torch.float16 or torch.bfloat16.
        backend: "dali", "torch", or "auto": DALI on a CUDA device if it is installed, else torch.
        device: where batches go. None is the current accelerator, else the CPU.
        threads: for the work on the CPU. None suits the machine.
        seed: with the epoch, the rank and the batch's position, it fixes every draw. None draws
            one from torch, and takes rank 0's.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        cameras: str | int | Iterable[str | int],
        *,
        resize: PerCamera[int | Sequence[int]] = None,
        fit: PerCamera[str] = "stretch",
        padding: PerCamera[int] = 0,
        crop: PerCamera[int | Sequence[int]] = None,
        resized_crop: PerCamera[Sequence[float]] = None,
        flip: PerCamera[bool | float] = False,
        vflip: PerCamera[bool | float] = False,
        rot90: PerCamera[bool] = False,
        rotate: PerCamera[float | Sequence[float]] = None,
        jitter: PerCamera[float | Sequence[float] | Mapping[str, float]] = None,
        per_frame: PerCamera[bool] = False,
        mean: PerCamera[float | Sequence[float] | torch.Tensor] = None,
        std: PerCamera[float | Sequence[float] | torch.Tensor] = None,
        layout: PerCamera[str] = "auto",
        bgr: PerCamera[bool] = False,
        channels: PerCamera[int] = None,
        max_value: PerCamera[float] = None,
        follow: Mapping[Any, str | int] | None = None,
        train: bool = True,
        stack: str | None = None,
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        device: DeviceLike = None,
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(loader)
        self._patterns = parse_cameras(cameras)
        self._follow = parse_follow(follow)
        self._settings = SettingsTable(
            resize=resize,
            fit=fit,
            padding=padding,
            crop=crop,
            resized_crop=resized_crop,
            flip=flip,
            vflip=vflip,
            rot90=rot90,
            rotate=rotate,
            jitter=jitter,
            per_frame=per_frame,
            mean=mean,
            std=std,
            layout=layout,
            bgr=bgr,
            channels=channels,
            max_value=max_value,
        )
        if stack is not None and not isinstance(stack, str):
            raise TypeError(f'stack must be a name for the result, such as "images"; got {stack!r}')
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}; got {dtype!r}")
        self._train = bool(train)
        self._version = saved.VERSION
        self._stack = stack
        self._dtype = dtype
        self._threads = None if threads is None else max(1, whole_number(threads, "threads"))
        self._seed = Seed(seed, self._given_world_size)
        if self._train:  # now if possible: one rank alone may look at a batch later
            self._seed.announce(self._owner)
        self._graphs = KeptGraphs()
        self._largest = LargestBatch()
        self._pool = BufferPool()  # kept between passes, since page faults are slow
        self._feed = Feed(device)
        self._backend = one_of(backend, "backend", ("auto", "dali", "torch"))
        if backend == "dali":
            import_dali()

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "torch"."""
        # Not in __init__, since looking for CUDA would make it unusable in forked children.
        return _best_backend(self._feed.wanted) if self._backend == "auto" else self._backend

    @property
    def device(self) -> torch.device:
        """Where the next pass delivers its batches."""
        return self._feed.device

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        # Once a pass has shown that batches are tiny, with no reading or copying to hide.
        is_tiny = 0 < self._largest.pixels <= _MOST_INLINE_PIXELS
        is_inline = (
            is_tiny and isinstance(self.inner, PreloadedLoader) and self.device.type == "cpu"
        )
        work = self._work(self._stack, allocate)
        return self._feed.open(self.inner, work, depth=0 if is_inline else 2, allocate=allocate)

    def close(self) -> None:
        super().close()
        self._graphs.release()
        self._pool = BufferPool()

    @property
    def _owner(self) -> str:
        return f"a pipeline of {sorted(self._patterns)}"

    def _agreed_seed(self) -> int | None:
        return self._seed.agree(self._owner) if self._train else None

    def _work(self, stack: str | None, allocate: Allocate | None) -> BatchWork:
        source = layers_of(self)[-1]
        fields = getattr(getattr(source, "dataset", None), "fields_by_place", {})
        plan = CameraPlan(
            patterns=self._patterns,
            follow=self._follow,
            settings=self._settings,
            seed=self._agreed_seed(),
            cuts_originals=self._version > 1,
            stack=stack,
            dtype=self._dtype,
            time_first=getattr(source, "collate_fn", None) is default_collate,
            grey_windows=[
                place
                for place, field in fields.items()
                if field.column and len(field.column.row_shape) == 2 and field.window.offsets
            ],
        )
        threads = self._threads or min(usable_cores(), _MOST_THREADS)
        make_backend = partial(_make_backend, self.backend, threads, self._pool, self._graphs)
        return BatchWork(plan, make_backend, allocate or self._pool.empty, self._largest)

    def state_dict(self) -> dict[str, Any]:
        self._agreed_seed()
        own = saved.entry(self._settings, self._seed.value, self._train, self._version)
        return saved.with_entry(super().state_dict(), own)

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        given = self._seed.value if self._seed.is_given else None
        own = saved.entry(self._settings, given, self._train, self._version)
        inner_state, own = saved.without_entry(state, own, strict=strict)
        super().load_state_dict(inner_state, strict=strict)
        self._version = own["version"]
        if own["seed"] is not None:
            self._seed.restore(own["seed"])

    def __repr__(self) -> str:
        return (
            f"MultiCameraPipeline({type(self.loader).__name__}, cameras={self._patterns}, "
            f"train={self._train}, backend={self.backend!r})"
        )


def preview(pipeline: MultiCameraPipeline) -> tuple[Any, dict[Path, Settings]]:
    """The first batch of the next pass, unstacked, with its cameras' settings."""
    work = pipeline._work(None, None)
    with pipeline.keeping_position(), closing(pipeline._feed.open(pipeline.inner, work)) as batches:
        try:
            _, batch = next(batches)
        except StopIteration:
            raise ValueError("the loader gave no batch to show") from None
    return batch, work.cameras


def _best_backend(device: torch.device | None) -> str:
    # On a CPU, torch is the faster of the two. ROCm also calls its devices "cuda".
    wants_cuda = device is None or device.type == "cuda"
    if not (wants_cuda and torch.version.cuda and torch.cuda.is_available()):
        return "torch"
    try:
        import_dali()
    except ImportError:
        return "torch"
    return "dali"


def _make_backend(
    name: str, threads: int, pool: BufferPool, graphs: KeptGraphs, transfer: Transfer
) -> Backend:
    if name == "dali":
        return DaliBackend(transfer, threads, graphs)
    if (streams := streams_for(transfer.device)) is None:
        return NativeBackend(threads, pool.empty)
    return TorchBackend(transfer, threads, streams.empty_pinned)
