"""Without the C code.

Windows has no native core and no pixel kernel, and nor has an install without a compiler. These
figures are from Linux, with `FASTPIPE_NATIVE=0`. The data and settings are those of the sections on
Zarr, for later epochs of `shuffle=True`, and on cameras.
"""

from contextlib import ExitStack

import pytest

from benchmarks.peers import CAMERAS, contender
from benchmarks.workload import BATCH, FRAME_BYTES, FRAMES, LAYOUTS, MEMORY, race, robot_store
from fastpipe import native
from fastpipe.selfcheck.workloads.wrappers import FRAME_KINDS

WITH_C, WITHOUT = "With the C code", "Python alone"


def compare(benchmark, monkeypatch, title, name, settings):
    assert native.core is not None, native.decoding_path()
    with ExitStack() as stack:
        contenders = {}
        for label, switch in {WITH_C: "1", WITHOUT: "0"}.items():
            monkeypatch.setenv(native.SWITCH, switch)
            contenders[label] = stack.enter_context(contender(name, settings))
        rates = race(benchmark, title, contenders, dict.fromkeys(contenders, 3), contenders)
    return rates[WITH_C] / rates[WITHOUT]


@pytest.mark.parametrize("layout", ["lz4-40", "zstd-40", "zstd-1"])
def test_camera_frames_from_zarr(benchmark, monkeypatch, store_folder, layout):
    settings = {
        "store": str(robot_store(store_folder, layout, FRAMES)),
        "memory": FRAMES * FRAME_BYTES // 20 if layout == "zstd-1" else MEMORY,
        "keys": CAMERAS,
        "windows": {"action": 50},
        "batch": BATCH,
    }
    title = f"Loading four cameras: Zarr {LAYOUTS[layout][0]}"
    assert compare(benchmark, monkeypatch, title, "fastpipe", settings) <= 2


@pytest.mark.parametrize("kind", FRAME_KINDS)
def test_camera_pipeline(benchmark, monkeypatch, kind):
    title = f"Augmenting four cameras on the CPU: {kind}"
    compare(benchmark, monkeypatch, title, "camera_pipeline", {"kind": kind})
