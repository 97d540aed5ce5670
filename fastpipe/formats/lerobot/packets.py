"""Where the frames of an mp4 file lie, and which of them belong to each episode."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.folder import library, opened
from fastpipe.plan import Integers, offsets_of
from fastpipe.stores.base import ByteRange
from fastpipe.stores.stored_file import StoredFile

_Seconds = NDArray[np.float64]
_EXACT_SECONDS = 1e-4  # LeRobot's own tolerance
_DRIFT_FRAMES = 2.5  # by which an episode's start may slip against the one before


class VideoKind(NamedTuple):
    """The codec parameters that set up a decoder."""

    decoder: str
    codec: str
    extradata: bytes | None
    width: int
    height: int
    pixel_format: str
    color_range: int
    colorspace: int


class Orientation(NamedTuple):
    """How a video's frames are turned or mirrored for display."""

    swaps_axes: bool = False
    down: int = 1  # the step along each upright axis
    across: int = 1

    def upright(self, height: int, width: int) -> tuple[int, int]:
        """The size at which a frame that is coded at this size is shown."""
        return (width, height) if self.swaps_axes else (height, width)

    def as_coded(self, upright: NDArray[Any]) -> NDArray[Any]:
        """A view of channel-first planes, through which a decoded frame is written upright."""
        planes = upright[:, :: self.down, :: self.across]
        return planes.swapaxes(1, 2) if self.swaps_axes else planes


class PacketRun(NamedTuple):
    """Consecutive packets that begin with a keyframe, and the frames that they must give."""

    packets: slice
    frames: range


class PacketIndex(NamedTuple):
    """A video's packets, numbered in decoding order, and its frames, in display order."""

    kind: VideoKind
    lost: int  # packets that the file lists, but that were cut off its end
    starts: NDArray[Any]  # by packet, as are the next two
    sizes: NDArray[Any]
    frames: NDArray[Any]  # -1 for one that is decoded only for the sake of others
    packets: NDArray[Any]  # by frame
    key_packets: NDArray[Any]
    key_frames: NDArray[Any]  # for each of those, the first frame that can be decoded from it

    def runs_for(self, wanted: Integers, lead_in: int) -> list[PacketRun]:
        """What to decode for these ascending frames: from each keyframe to the last one wanted.

        Each run begins `lead_in` groups of pictures early. It must then give one whole group before
        those wanted, since the first frames that FFmpeg takes for refreshed can still be wrong.
        """
        keys = self.key_frames.searchsorted(wanted, "right") - 1
        if keys[0] < 0:
            raise StoreError("the video does not begin with a keyframe")
        runs: list[PacketRun] = []
        for key, last in dict(zip(keys.tolist(), wanted.tolist(), strict=True)).items():
            start = int(self.key_packets[max(0, key - lead_in)])
            first = int(self.key_frames[max(0, key - min(1, lead_in))])
            if runs and start <= runs[-1].packets.stop:  # nothing to skip, so the run goes on
                previous = runs.pop()
                start, first = previous.packets.start, previous.frames.start
            stop = max(self.packets[first : last + 1].tolist()) + 1
            runs.append(PacketRun(slice(start, stop), range(first, last + 1)))
        return runs

    def ranges(self, packets: slice) -> list[ByteRange]:
        return list(zip(self.starts[packets].tolist(), self.sizes[packets].tolist(), strict=True))


def index_packets(file: StoredFile) -> tuple[PacketIndex, _Seconds]:
    """The index, and the time of each frame."""
    with _video_of(file) as (container, stream):
        table = _table_of(*_own_entries(stream) or _demuxed(container, stream))
        table = table[table[:, 0] + table[:, 1] <= (file.size() or 2**62)]
        return _index_of(stream, table, max(0, stream.frames - len(table)))


def index_episode(
    file: StoredFile, frames: range, rows: int, span: _Seconds, fps: float
) -> PacketIndex | None:
    """An index of only these frames, if counts and times all agree that they are the episode's.

    `rows` is the total of all the file's episodes, and `span` is this one's start and end time.
    """
    with _video_of(file) as (_, stream):
        if (own := _own_entries(stream)) is None:
            return None
        entries, time = own
        if len(entries) != rows or entries[0].is_discard or entries[rows - 1].is_discard:
            return None
        if entries[rows - 1].pos + entries[rows - 1].size > (file.size() or 0):
            return None
        index, times = _index_of(stream, _table_of((entries[at] for at in frames), time), 0)
    if len(times) != len(frames) or 0 not in index.key_frames[:1]:
        return None
    return index if np.abs([times[0], times[-1] + 1 / fps] - span).max() < 0.25 / fps else None


def count_frames(file: StoredFile) -> int:
    """As the file's header has it. 0 if it does not say."""
    with _video_of(file) as (_, stream):
        return int(stream.frames)


def orientation_of(file: StoredFile) -> Orientation:
    """PyAV shows the file's display matrix only on frames, so one keyframe is decoded."""
    av, frames = library("av"), []
    with _video_of(file) as (container, stream):
        context = stream.codec_context
        context.thread_count, context.options = 1, {"flags2": "+showall"}
        for packet in filter(attrgetter("is_keyframe"), container.demux(stream)):
            with suppress(av.FFmpegError):  # reading that frame will report it
                # A copy, since the packet may be marked as one to discard.
                frames = context.decode(av.Packet(bytes(packet))) or context.decode(None)
            if frames:
                break
            context.flush_buffers()
        if not frames or (matrix := frames[0].side_data.get("DISPLAYMATRIX")) is None:
            return Orientation()
        a, b, c, d = np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]).tolist()
    if (a or d) and (b or c):
        raise StoreError("it is marked as turned by other than right angles: encode it upright")
    return Orientation(bool(b), b + d or 1, a + c or 1)


@contextmanager
def _video_of(file: StoredFile) -> Iterator[tuple[Any, Any]]:
    av = library("av")
    # Before 19, which dropped this option, a title that is not UTF-8 would stop the opening.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # Only mp4: other formats can name further files to open, and do not store packets whole.
        with (
            opened(file) as content,
            av.open(content, format="mp4", **lenient) as box,
        ):
            if not box.streams.video:
                raise StoreError("it has no video stream")
            if box.streams.video[0].codec_context is None:
                raise StoreError("this build of PyAV has no decoder for its codec")
            yield box, box.streams.video[0]
    except av.FFmpegError as error:
        raise StoreError(f"it is cut short, damaged or not an mp4 ({error.strerror})") from error


def _index_of(stream: Any, table: Integers, lost: int) -> tuple[PacketIndex, _Seconds]:
    starts, sizes, ticks, is_key, is_hidden = table.T
    packets = np.flatnonzero(is_hidden == 0)
    packets = packets[ticks[packets].argsort(kind="stable")]
    frames = np.full(len(table), -1)
    frames[packets] = np.arange(len(packets))
    keys = np.flatnonzero(is_key)
    parts = starts, sizes, frames, packets, keys, ticks[packets].searchsorted(ticks[keys])
    index = PacketIndex(_kind_of(stream.codec_context), lost, *map(_compact, parts))
    return index, ticks[packets].astype(np.float64) * float(stream.time_base)


def place_episodes(
    index: PacketIndex,
    times: _Seconds,
    episodes: list[int],
    lengths: Integers,
    spans: _Seconds,
    fps: float,
    row_times: Callable[[int], _Seconds],
    videos_add_up: Callable[[], bool],
) -> list[int | str]:
    """For each of a file's episodes, in order of time: its first frame, or an error message.

    `spans` has each one's start and end time from the metadata. If the file has as many frames as
    the episodes have rows, counting decides. Otherwise the times show which episodes are affected.
    """
    total, rows = len(times), int(lengths.sum())
    counted, by_number = offsets_of(lengths)[:-1], np.argsort(episodes)
    is_in_order = episodes == sorted(episodes)
    slips = np.diff(spans[:, 0]) * fps - lengths[:-1]
    late = max(0, spans[0, 0] - times[0]) * fps if total else 0
    is_gapless = np.abs([late, *slips]).max() <= _DRIFT_FRAMES
    # Writers append episodes in order. Times that say otherwise may come from a stale file number,
    # which would leave another video with too many or too few frames.
    is_odd = not is_in_order or (total + index.lost == rows and not is_gapless)
    is_in_doubt = is_odd and not videos_add_up()
    if not is_in_order and not is_gapless:  # one stale offset is outvoted by the others
        counted[by_number] = offsets_of(lengths[by_number])[:-1]
        is_in_doubt |= (np.abs(spans[:, 0] * fps - counted) > _DRIFT_FRAMES).sum() > 1
    if is_in_doubt:
        return [
            "the episodes that name this video do not follow one another in it, so some "
            "from_timestamp or file_index is stale"
        ] * len(episodes)
    if index.lost and total + index.lost == rows:
        # The last group of pictures may lack frames from its middle.
        whole = int(index.key_packets.max(initial=0))
        return [
            first
            if first + length <= whole
            else f"the episode has {length:,} rows, but its video is cut short after "
            f"{min(length, max(0, total - first)):,} frames of it"
            for first, length in zip(counted.tolist(), lengths.tolist(), strict=True)
        ]
    timed = _nearest(times, spans[:, 0]) if total else counted
    is_key = np.isin(timed, index.key_frames)
    if total == rows:
        # The totals also agree if one episode's video is too short and another's too long. That
        # shows as times that differ from the counts, and all fall on keyframes.
        surplus = (spans[:, 1] - spans[:, 0]) * fps - lengths
        if (timed == counted).all() or not (
            is_key.all() and (surplus >= 0.5).any() and (surplus <= -0.5).any()
        ):
            return list(counted.tolist())

    def fault(length: int, frames: int, why: str = "") -> str:
        return f"the episode has {length:,} rows, but its video has {frames:,} frames{why}"

    if len(lengths) > 1 and (not total or np.fmax.reduce(spans[-1]) > times[-1] + 1.5 / fps):
        why = f"they have {rows:,} rows, but it has {total:,} frames and ends sooner than declared"
        return [
            f"the episode has {length:,} rows, and shares a video that lacks frames at an unknown "
            f"place with {len(lengths) - 1:,} more: {why}"
            for length in lengths.tolist()
        ]
    if not total:
        return [fault(int(lengths[0]), 0)]
    miss = np.abs(times[timed] - spans[:, 0])
    is_sure = (miss <= _EXACT_SECONDS) | (is_key & (miss < 0.25 / fps))
    is_sure[0] |= spans[0, 0] <= times[0]
    ends = [*timed[1:].tolist(), total]
    stops = np.fmin(spans[:, 1], spans[:, 0] + lengths / fps) - 1.5 / fps
    overlaps = np.append(stops[:-1] > spans[1:, 0], False)
    overlaps[1:] |= np.maximum.accumulate(stops)[:-1] > spans[1:, 0]
    placed: list[int | str] = []
    for at, (first, end, length) in enumerate(
        zip(timed.tolist(), ends, lengths.tolist(), strict=True)
    ):
        if not is_sure[at]:
            placed.append(
                f"the episode has {length:,} rows, and no frame at its from_timestamp, in a video "
                f"with {total:,} frames for {rows:,} rows"
            )
        elif overlaps[at]:
            placed.append(
                "the episode and another claim the same frames, so the from_timestamp or "
                "file_index of one is stale"
            )
        elif end - first < length:
            placed.append(fault(length, end - first))
        elif end - first > length and not _count_up(times[first:end], row_times(at)):
            placed.append(fault(length, end - first, ", and its timestamps do not pick the first"))
        else:
            placed.append(first)
    return placed


def _count_up(times: _Seconds, row_times: _Seconds) -> bool:
    """Whether rows are the first frames, rather than what was left by trimming or thinning."""
    return bool((_nearest(times - times[0], row_times) == np.arange(len(row_times))).all())


def _nearest(times: _Seconds, wanted: _Seconds) -> Integers:
    return ((times[1:] + times[:-1]) / 2).searchsorted(wanted)


def _kind_of(context: Any) -> VideoKind:
    return VideoKind(
        context.name,
        context.codec.canonical_name,
        context.extradata,
        context.width,
        context.height,
        context.pix_fmt or "",
        context.color_range,
        context.colorspace,
    )


def _own_entries(stream: Any) -> tuple[Any, str] | None:
    """The file's own table of packets, which PyAV 17 shows, and its attribute for time.

    It spares reading all of the file. Its times are those of decoding, so it serves only where
    frames are not reordered.
    """
    entries = getattr(stream, "index_entries", ())
    is_usable = 0 < len(entries) == stream.frames and not stream.codec_context.has_b_frames
    return (entries, "timestamp") if is_usable else None


def _demuxed(container: Any, stream: Any) -> tuple[Iterable[Any], str]:
    packets = container.demux(stream)
    return (p for p in packets if p.size and p.pts is not None and not p.is_corrupt), "pts"


def _table_of(packets: Iterable[Any], time: str) -> Integers:
    rows = map(attrgetter("pos", "size", time, "is_keyframe", "is_discard"), packets)
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 5)


def _compact(numbers: Integers) -> NDArray[Any]:
    """As int32 where possible, since an index stays in memory as long as its dataset."""
    return numbers.astype(np.int32 if numbers.max(initial=0) < 2**31 else np.int64)
