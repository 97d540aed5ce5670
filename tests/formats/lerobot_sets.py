"""Small LeRobot datasets whose frames spell their row number."""

import io
import json
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS, BITS, CAMERA = 30, 8, "observation.images.top"
TASKS = ["pick up the cube", "öffne die Schublade"]
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_QUIET_X265 = "log-level=none:pools=none:frame-threads=1"
_REFRESH = "intra-refresh=1:scenecut=0:keyint=4:b-adapt=0"
# Encoder, pixel format, options, and the frames that are forced to be keyframes.
ENCODINGS = {
    "av1": ("libsvtav1", "yuv420p", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}, ()),
    "h264": ("libx264", "yuv420p", {"g": "2"}, ()),
    "h264-plain": ("libx264", "yuv420p", {"g": "2", "bf": "0"}, ()),
    "h264-uneven": ("libx264", "yuv420p", {"x264-params": "scenecut=0:b-adapt=0"}, (3, 12, 13)),
    "h264-open": ("libx264", "yuv420p", {"x264-params": "keyint=9:open-gop=1:b-adapt=0"}, ()),
    "h264-refresh": ("libx264", "yuv420p", {"x264-params": f"{_REFRESH}:bframes=0"}, ()),
    "h264-refresh-b": ("libx264", "yuv420p", {"x264-params": f"{_REFRESH}:bframes=2"}, ()),
    "hevc-open": ("libx265", "yuv420p", {"x265-params": f"keyint=9:b-adapt=0:{_QUIET_X265}"}, ()),
    "mpeg4": ("mpeg4", "yuv420p", {"g": "10", "bf": "2", "b": "2M"}, ()),
    "depth": ("libx265", "gray12le", {"x265-params": f"lossless=1:keyint=2:{_QUIET_X265}"}, ()),
}


def frame_of(row, size=(64, 80)):
    """Bars for the row's bits above, and red below, which shows the order of the channels."""
    frame = np.empty((*size, 3), np.uint8)
    frame[:] = (row >> (np.arange(size[1]) * BITS // size[1]) & 1)[:, None] * 255
    frame[size[0] // 2 :] = 200, 100, 30
    return frame


def rows_spelled(frames):
    """From uint8 frames shaped (..., height, width, 3)."""
    frames = np.asarray(frames)
    height, width = frames.shape[-3:-1]
    assert np.abs(frames[..., -3, 3, :].astype(int) - (200, 100, 30)).max() < 25
    bars = frames[..., height // 4, :, 1][..., (2 * np.arange(BITS) + 1) * width // (2 * BITS)]
    return ((bars > 127) << np.arange(BITS)).sum(-1).tolist()


def depth_codes(row):
    return ((np.arange(64 * 80) + row) % 4096).astype("<u2").reshape(64, 80)


@cache
def encoded(rows, encoding="h264", size=(64, 80), fps=FPS):
    encoder, pixels, options, keyframes = ENCODINGS[encoding]
    with av.open(data := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream(encoder, fps, options=options)
        stream.height, stream.width, stream.pix_fmt, stream.thread_count = *size, pixels, 1
        for at, row in enumerate(rows):
            if encoding == "depth":
                frame = av.VideoFrame(*size[::-1], pixels)
                plane = np.frombuffer(frame.planes[0], "<u2").reshape(size[0], -1)
                plane[:, : size[1]] = depth_codes(row)
            else:
                frame = av.VideoFrame.from_ndarray(frame_of(row, size), "rgb24").reformat(
                    format=pixels
                )
            frame.pict_type = av.video.frame.PictureType.I if at in keyframes else 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return data.getvalue()


def join_videos(path, videos, **options):
    """End to end with no encoding, as LeRobot joins episodes. Returns when each starts and ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    times, stream = [Fraction(0)], None
    with av.open(str(path), "w", options=options) as joined:
        for video in videos:
            with av.open(io.BytesIO(video)) as part:
                own = part.streams.video[0]
                stream = stream or joined.add_stream_from_template(own, opaque=True)
                shift = int(times[-1] / own.time_base)
                times.append(times[-1] + own.frames / own.average_rate)
                for packet in part.demux(own):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        joined.mux(packet)
    return list(map(float, times))


def mark_as_turned(path, a, b, c, d):
    """Sets the track's display matrix, which shows (x, y) at (ax + cy, bx + dy)."""
    before, box, after = path.read_bytes().partition(b"tkhd")
    matrix = (np.array([a, b, 0, c, d, 0, 0, 0, 2**14]) * 2**16).astype(">i4").tobytes()
    path.write_bytes(before + box + after[:40] + matrix + after[76:])


def png(pixels, format="PNG"):
    Image.fromarray(pixels).save(data := io.BytesIO(), format)
    return {"bytes": data.getvalue(), "path": None}


def write_table(path, tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


def change_table(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def with_column(name, values):
    return lambda table: table.set_column(table.schema.get_field_index(name), name, [values])


def change_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def write_dataset(root, version="v3.0", lengths=(13, 20, 9, 16), encoding="h264", filmed=None):
    """`encoding` may be "images". `filmed` gives some episodes' videos other rows than their own.

    In v3.0, tables hold two episodes each, and videos three.
    """
    is_v3, is_video = version == "v3.0", encoding != "images"
    starts = np.cumsum([0, *lengths]).tolist()
    tables, videos, episodes = [], [], []
    for number, length in enumerate(lengths):
        rows = np.arange(starts[number], starts[number + 1])
        columns = {
            "action": pa.FixedSizeListArray.from_arrays(np.c_[rows, -rows].ravel() / 2, 2),
            "next.done": rows == rows[-1],
            "gripper": rows.astype(np.int16),
            "timestamp": np.arange(length, dtype=np.float32) / FPS,
            "frame_index": np.arange(length),
            "episode_index": np.full(length, number),
            "index": rows,
            "task_index": np.full(length, number % 2),
        }
        if is_video:
            videos.append(encoded(tuple((filmed or {}).get(number, rows.tolist())), encoding))
        else:
            columns[CAMERA] = [png(frame_of(row)) for row in rows]
        tables.append(pa.table(columns))
        episodes.append({"episode_index": number, "tasks": [TASKS[number % 2]], "length": length})
    types = {name: str(tables[0][name].type) for name in columns} | {"timestamp": "float32"}
    features = {
        name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in types.items()
    }
    features["action"] = {"dtype": "float64", "shape": [2], "names": None}
    features[CAMERA] = {
        "dtype": "video" if is_video else "image",
        "shape": [64, 80, 1 if encoding == "depth" else 3],
        "names": ["height", "width", "channels"],
        "info": {"is_depth_map": encoding == "depth"},
    }
    (root / "meta").mkdir(parents=True)
    paths = (_write_v3 if is_v3 else _write_v2)(root, tables, videos, episodes)
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 3, "features": features}
    info |= {"total_episodes": len(lengths), "total_frames": starts[-1], "total_tasks": 2}
    info |= {"splits": {"train": "0:3", "val": f"3:{len(lengths)}"}, **paths}
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))
    return root


def v2_table(root, episode):
    return root / f"data/chunk-{episode // 3:03d}/episode_{episode:06d}.parquet"


def v2_video(root, episode):
    return root / f"videos/chunk-{episode // 3:03d}/{CAMERA}/episode_{episode:06d}.mp4"


def v3_table(root, file):
    return root / f"data/chunk-000/file-{file:03d}.parquet"


def v3_video(root, file):
    return root / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4"


def v3_episodes(root):
    return root / "meta/episodes/chunk-000/file-000.parquet"


def _write_v2(root, tables, videos, episodes):
    for number, table in enumerate(tables):
        write_table(v2_table(root, number), [table])
    for number, video in enumerate(videos):
        join_videos(v2_video(root, number), [video])
    write_lines(root / "meta/episodes.jsonl", episodes)
    write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": TASKS[n]} for n in (0, 1)])
    name = "episode_{episode_index:06d}"
    return {
        "data_path": f"data/chunk-{{episode_chunk:03d}}/{name}.parquet",
        "video_path": f"videos/chunk-{{episode_chunk:03d}}/{{video_key}}/{name}.mp4",
    }


def _write_v3(root, tables, videos, episodes):
    for first in range(0, len(tables), 2):
        write_table(v3_table(root, first // 2), tables[first : first + 2])
    for first in range(0, len(videos), 3):
        times = join_videos(v3_video(root, first // 3), videos[first : first + 3])
        for episode, start, end in zip(episodes[first:], times, times[1:], strict=False):
            own = {"chunk_index": 0, "file_index": first // 3}
            own |= {"from_timestamp": start, "to_timestamp": end}
            episode |= {f"videos/{CAMERA}/{name}": value for name, value in own.items()}
    for number, (episode, table) in enumerate(zip(episodes, tables, strict=True)):
        episode |= {"data/chunk_index": 0, "data/file_index": number // 2}
        first = table["index"][0].as_py()
        episode |= {"dataset_from_index": first, "dataset_to_index": first + len(table)}
    write_table(v3_episodes(root), [pa.Table.from_pylist(episodes)])
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
    write_table(root / "meta/tasks.parquet", [tasks])
    return V3_PATHS
