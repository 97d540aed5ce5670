"""Packets to pixels, with a bounded pool of decoders for the process."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.folder import library
from fastpipe.formats.lerobot.packets import Orientation, PacketIndex, VideoKind
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.fitting import fitted
from fastpipe.support.per_process import PerProcess

_IDLE_PIXELS, _MOST_IDLE = 8 * 640 * 480, 16  # a decoder holds about 15 bytes for each pixel
_DEPTH_CODES = 4096
_FULL_RANGE = 2
# By FFmpeg's number for a frame's matrix. PyAV 15 heeds it only if it is named.
_MATRICES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M"}


class LostFramesError(StoreError):
    """The decoder took its packets, but did not give every frame."""


class FrameForm(NamedTuple):
    """How frames are delivered."""

    size: tuple[int, int] | None = None  # height and width; None leaves them as stored
    channels_first: bool = False
    fit: str = "stretch"
    is_upright: bool = True  # False disregards a video's mark that it is turned
    depth_unit: str = "mm"

    def row_shape(self, height: int, width: int, channels: int) -> tuple[int, ...]:
        size = self.size or (height, width)
        return (channels, *size) if self.channels_first else (*size, channels)

    def planes(self, row: NDArray[Any]) -> NDArray[Any]:
        """A channel-first view."""
        return row if self.channels_first else row.transpose(2, 0, 1)

    @contextmanager
    def fitting(self, stored: tuple[int, int], planes: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Gives the planes to scale a whole frame to. They are then cut or padded into `planes`."""
        if self.size is None and stored != planes.shape[1:]:
            raise StoreError(
                f"its frames are {stored} in height and width, and another episode's are "
                f"{planes.shape[1:]}. Pass resize= to give them one size"
            )
        scaled, kept, place = fitted(stored, self.size or stored, self.fit)
        if scaled == planes.shape[1:]:
            yield planes
            return
        yield (whole := np.empty((len(planes), *scaled), planes.dtype))
        planes[...] = 0
        planes[:, place[0], place[1]] = whole[:, kept[0], kept[1]]


def decode_frames(
    file: StoredFile,
    index: PacketIndex,
    wanted: dict[int, NDArray[Any]],
    form: FrameForm,
    orientation: Orientation,
    depths: NDArray[np.float32] | None,
    lead_in: int,
) -> None:
    """`wanted` maps ascending frames to their planes. `depths` has each depth code's value."""
    av, runs = library("av"), index.runs_for(np.fromiter(wanted, np.int64), lead_in)
    stored = iter(file.read([part for run in runs for part in index.ranges(run.packets)]))
    try:
        with _POOL.get(_DecoderPool).borrowed(index.kind, file) as decoder:
            for run in runs:
                packets = zip(index.frames[run.packets].tolist(), stored, strict=False)
                for frame in decoder.frames(packets, run.frames):
                    if (planes := wanted.get(frame.pts)) is None:
                        continue
                    with form.fitting(orientation.upright(frame.height, frame.width), planes) as to:
                        if depths is None:
                            decoder.to_rgb(frame, orientation.as_coded(to))
                        else:
                            _to_depth(frame, orientation.as_coded(to)[0], depths)
    except av.FFmpegError as error:
        raise StoreError(f"it is damaged: some frames do not decode ({error.strerror})") from error


def depth_values(settings: Mapping[str, Any], unit: str) -> NDArray[np.float32]:
    """Metres or whole millimetres for each 12-bit code, in float32 as LeRobot computes them."""
    defaults = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    given = {name: settings.get(f"video.{name}") for name in defaults}
    try:
        least, most, shift, is_log = (
            float(defaults[name] if value is None else value) for name, value in given.items()
        )
        low, high = (math.log(n + shift) if is_log else n for n in (least, most))
    except (TypeError, ValueError):
        raise StoreError(f"its depth settings in info.json are not usable: {given}") from None
    steps = np.arange(_DEPTH_CODES, dtype=np.float32) * ((high - low) / (_DEPTH_CODES - 1)) + low
    # Rounded from float64, since numpy's float32 exp differs between processors.
    metres = np.exp(steps.astype(np.float64)).astype(np.float32) - shift if is_log else steps
    metres = metres.clip(least, most)
    return np.asarray(metres if unit == "m" else np.rint(metres * 1000).clip(0, 65535), np.float32)


def check_depth_format(pixel_format: str) -> None:
    if not pixel_format.endswith("12le"):
        raise StoreError(f"it is depth stored as {pixel_format}, not in LeRobot's 12 bits")


def copy_plane(source: NDArray[Any], out: NDArray[Any]) -> None:
    """A depth map is scaled by nearest neighbour, since a blend of two surfaces lies on neither."""
    if source.shape != out.shape:
        sides = zip(source.shape, out.shape, strict=True)
        source = source[
            np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides))
        ]
    out[...] = source


class _VideoDecoder:
    """An FFmpeg decoder that is fed packets and holds no file, so other videos can reuse it."""

    def __init__(self, kind: VideoKind) -> None:
        self._av = av = library("av")
        self._context = context = av.CodecContext.create(kind.decoder, "r")
        for name in ("extradata", "width", "height", "color_range", "colorspace"):
            setattr(context, name, getattr(kind, name))
        context.thread_count = 1  # our own threads fill the cores
        # FFmpeg conceals damage unless told to "explode". H.264 would then also fail at some valid
        # keyframes, so there we rely on `is_corrupt`.
        context.options = {} if kind.codec == "h264" else {"err_detect": "explode"}
        self._converter = av.video.reformatter.VideoReformatter()
        self._settings = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
        self.pixels = kind.width * kind.height

    def frames(self, packets: Iterable[tuple[int, memoryview]], due: range) -> Iterator[Any]:
        """Each of the frames `due`, with its number as its `pts`."""
        number = due.start
        for frame in self._decoded(packets):
            if frame.pts is None or frame.pts not in due:
                continue
            if frame.pts != number or frame.is_corrupt:
                break
            yield frame
            number += 1
        else:
            if number == due.stop:
                return
        raise LostFramesError("it is damaged: some frames do not decode, or come out of order")

    def _decoded(self, packets: Iterable[tuple[int, memoryview]]) -> Iterator[Any]:
        for number, data in packets:
            packet = self._av.Packet(len(data))  # with the padding that decoders read into
            packet.update(data)
            packet.pts = number
            yield from self._context.decode(packet)
        yield from self._context.decode(None)
        self._context.flush_buffers()

    def to_rgb(self, frame: Any, planes: NDArray[Any]) -> None:
        height, width = planes.shape[1:]
        is_scaled = (frame.height, frame.width) != (height, width)
        # Planar RGB spares a transposition. Unscaled, it equals rgb24's values only in this case.
        is_planar = is_scaled or (
            planes.flags.c_contiguous
            and frame.format.name == "yuv420p"
            and width % 16 == height % 2 == 0
        )
        rgb = self._converter.reformat(
            frame,
            width,
            height,
            "gbrp" if is_planar else "rgb24",
            src_colorspace=_MATRICES.get(frame.colorspace),
            dst_colorspace="ITU601",
            # FFmpeg's bilinear widens with the scale, which antialiases. Bicubic is torchcodec's.
            interpolation="BILINEAR" if is_scaled else "BICUBIC",
            src_color_range=frame.color_range,
            dst_color_range=_FULL_RANGE,
            **self._settings,
        )
        if is_planar:
            for channel, plane in zip((1, 2, 0), rgb.planes, strict=True):
                planes[channel] = _pixels(plane, np.uint8)
        else:
            planes[...] = rgb.to_ndarray().transpose(2, 0, 1)


class _DecoderPool:
    """Idle decoders, the longest unused first. Each reading thread holds one more."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, _VideoDecoder]] = []
        self._lock = threading.Lock()

    @contextmanager
    def borrowed(self, kind: VideoKind, file: StoredFile) -> Iterator[_VideoDecoder]:
        # Each AV1 keyframe states all its settings, so files can share a decoder. With other
        # codecs, one file's settings can survive a flush.
        purpose = kind if kind.codec == "av1" else (kind, file.path or file.name)
        with self._lock:
            fitting = [at for at, (own, _) in enumerate(self._idle) if own == purpose]
            decoder = self._idle.pop(fitting[-1])[1] if fitting else None
        decoder = decoder or _VideoDecoder(kind)
        yield decoder
        with self._lock:
            self._idle.append((purpose, decoder))
            while len(self._idle) > _MOST_IDLE or (
                sum(idle.pixels for _, idle in self._idle[:-1]) > _IDLE_PIXELS
            ):
                del self._idle[0]


_POOL: PerProcess[_DecoderPool] = PerProcess()


def _to_depth(frame: Any, out: NDArray[Any], depths: NDArray[np.float32]) -> None:
    check_depth_format(frame.format.name)
    copy_plane(depths.take(_pixels(frame.planes[0], "<u2"), mode="clip"), out)


def _pixels(plane: Any, dtype: Any) -> NDArray[Any]:
    strides = plane.line_size, np.dtype(dtype).itemsize
    return np.ndarray((plane.height, plane.width), dtype, plane, strides=strides)
