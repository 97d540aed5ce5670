"""The whole stack with no extras and no POSIX-only calls, under spawn. Run as a program."""

import multiprocessing
import os
import shutil
import sys

# These look for such calls as they load, and have their own ways on Windows.
import filelock  # noqa: F401
import numpy as np
import psutil  # noqa: F401
import torch
import torch._dynamo
import zarr

for name in (
    "pread",
    "preadv",
    "readv",
    "fork",
    "register_at_fork",
    "sched_getaffinity",
    "posix_fadvise",
):
    if hasattr(os, name):
        delattr(os, name)
os.process_cpu_count = os.cpu_count  # what Python 3.13 does where there is no affinity
for name in (
    "fcntl",
    "resource",
    "PIL",
    "simplejpeg",
    "imagecodecs",
    "nvidia",
    "s3fs",
    "aiohttp",
    "safetensors",
):
    sys.modules[name] = None


def main():
    multiprocessing.set_start_method("spawn", force=True)
    import fastpipe
    from fastpipe.cli.main import main as command
    from fastpipe.reference import make_robot_store

    store = make_robot_store("mes données 数据.zarr", 120, image_size=16, chunk_frames=8)
    zipped = shutil.make_archive("mes données 数据", "zip", store)
    expected = zarr.open_array(str(store / "data" / "cam0"), mode="r")[:]
    copy = fastpipe.to_zarr(fastpipe.ChunkDataset(zipped), "copie é.zarr", num_workers=2)
    samples = [(frame, row) for row, frame in enumerate(expected)]
    for loader in (
        fastpipe.ChunkLoader(zipped, 16),
        fastpipe.GPUPrefetcher(fastpipe.ChunkLoader(copy, 16), "cpu"),
        fastpipe.PreloadedLoader(copy, 16, device="cpu"),
    ):
        assert np.array_equal(torch.cat([batch["cam0"] for batch in loader]), expected)
    loader = fastpipe.PreloadedLoader(samples, 120, num_workers=2, device="cpu")
    ((images, _),) = fastpipe.MultiCameraPipeline(loader, 0, device="cpu")
    np.testing.assert_allclose(images.permute(0, 2, 3, 1) * 255, expected, atol=1e-3)
    report = fastpipe.diagnose(loader, lambda batch: batch[0].float().sum(), seconds=0.3)
    report.save("rapport é.html")
    assert command(["inspect", zipped, "--verify"]) == 0
    for wanting, extra in (
        (lambda: fastpipe.MultiCameraPipeline(loader, 0, backend="dali"), "dali-cuda1"),
        (
            lambda: fastpipe.save_contact_sheet(fastpipe.MultiCameraPipeline(loader, 0), "s.png"),
            "images",
        ),
        (lambda: fastpipe.ChunkDataset("http://127.0.0.1:1/s.zarr"), "remote"),
    ):
        try:
            wanting()
        except ImportError as error:
            assert f'pip install ".[{extra}' in str(error)
        else:
            raise AssertionError(f"nothing asked for the {extra} extra")
    print("all done")


if __name__ == "__main__":
    main()
