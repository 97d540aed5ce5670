"""The GPU paths: as far as they go without a GPU, and in full with one."""

from unittest.mock import Mock

import pytest
import torch

from fastpipe import GPUPrefetcher, MultiCameraPipeline
from fastpipe.batches.tensors import move_blocking
from fastpipe.cameras.backends import dali_graph, tasks, torch_backend
from fastpipe.cameras.backends.dali_backend import DaliBackend, KeptGraphs
from fastpipe.cameras.backends.dali_graph import Branch, define_pipeline
from fastpipe.cameras.backends.followers import follow
from fastpipe.cameras.backends.native_backend import NativeBackend
from fastpipe.cameras.backends.torch_backend import TorchBackend
from fastpipe.cameras.input.layouts import read_frames
from fastpipe.cameras.plan.jobs import plan_job
from fastpipe.cameras.plan.settings import SettingsTable
from fastpipe.device.transfer import Transfer
from fastpipe.loaders.stage import Mark
from fastpipe.selfcheck.checks.cameras import check_backend
from tests.cameras.pictures import encode, gap, levels, pictures

EVERYTHING = {"resize": 22, "padding": 1, "crop": 18, "flip": True, "jitter": (0.3, 0.3, 0.3, 0.1)}
TURNED = {**EVERYTHING, "vflip": True, "rot90": True}
WARPED = {**TURNED, "rotate": 30, "resized_crop": (0.3, 1)}
CUT = {**WARPED, "resize": None, "padding": 0}


def jobs(**arguments):
    frames = pictures(3, 2)
    values = {
        "HWC": frames,
        "CHW": frames.movedim(-1, -3).contiguous().float(),
        "HW": frames[..., 0],
        "encoded": encode(frames, "JPEG"),
    }
    settings = SettingsTable(**arguments).resolve(["cam"])["cam"]
    return [
        plan_job(read_frames("cam", value, layout, Mark(0, 0, 0)), settings, seed=0)
        for layout, value in values.items()
    ]


def empty(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def results(backend, work, device="cpu"):
    outputs = [torch.empty(job.shape, device=device) for job in work]
    backend.run(work, outputs)
    return outputs


@pytest.mark.parametrize(
    "arguments", [{}, {"channels": 1}, {"channels": 3, **EVERYTHING}, TURNED, WARPED, CUT]
)
def test_the_operations_for_an_accelerator_give_the_hosts_pixels(arguments, monkeypatch):
    wanted = results(NativeBackend(1, empty), jobs(**arguments))
    monkeypatch.setattr(torch_backend, "_CPU_BYTES", 2 * 2 * 24 * 32 * 12)
    monkeypatch.setattr(tasks, "_LEAST_TASK_PIXELS", 1)
    work, backend = jobs(**arguments), TorchBackend(Transfer(torch.device("cpu")), 2, empty)
    torch.testing.assert_close(results(backend, work), wanted)


@pytest.mark.parametrize("arguments", [EVERYTHING, TURNED, WARPED, CUT])
def test_they_never_read_from_the_accelerator_nor_mix_in_host_tensors(arguments):
    # Meta tensors have no values, so any wait for one fails, as does a mix of devices.
    transfer = Transfer(meta := torch.device("meta"))
    transfer.device, transfer.move = meta, lambda batch: move_blocking(batch, meta)
    outputs = results(TorchBackend(transfer, 1, empty), work := jobs(**arguments), meta)
    assert follow("mask", torch.ones(3, 2, 24, 32), "auto", work[0], transfer).is_meta
    assert [output.shape[2:] for output in outputs] == [(c, 18, 18) for c in (3, 3, 1, 3)]


@pytest.mark.parametrize("arguments", [EVERYTHING, WARPED, CUT])
def test_the_gpu_graph_is_constructed_and_serialised(dali, arguments):
    raw, planar, _, encoded = jobs(**arguments)
    branches = [
        Branch.of(raw, raw.frames.pixels, "HWC"),
        Branch.of(planar, planar.frames.pixels, "CHW")._replace(source_device="gpu"),
        Branch.of(encoded, None, "encoded"),
    ]
    pipeline = define_pipeline(branches, 6, threads=2, on_gpu=True, device_id=None)
    assert [output.device for output in pipeline._graph_out] == ["gpu"] * 3
    graph = pipeline.serialize()
    for word in (b"mixed", b"jpeg_fancy_upsampling", b"Resize", b"CropMirrorNormalize"):
        assert word in graph


def test_dali_runs_once_a_batch_and_torch_waits_at_both_borders(dali, monkeypatch):
    events, transfer, run = [], Transfer(torch.device("cpu")), dali.Pipeline.run
    transfer.drain = lambda: events.append(("drain", bool(outputs[-1].any())))
    monkeypatch.setattr(dali.Pipeline, "run", lambda *a, **k: events.append("run") or run(*a, **k))
    work = jobs(**EVERYTHING)
    outputs = [torch.zeros(job.shape) for job in work]
    DaliBackend(transfer, 1, KeptGraphs()).run(work, outputs)
    assert events == [("drain", False), "run", ("drain", True)]


def test_padding_that_comes_and_goes_does_not_rebuild_dali_each_time(dali, monkeypatch):
    built, build = set(), dali.Pipeline.build
    monkeypatch.setattr(dali.Pipeline, "build", lambda self: built.add(self) or build(self))
    (frame,) = encode(pictures(1))
    batches = [
        {"cam": [[b"" if pad else frame, frame]], "cam_is_pad": torch.tensor([[pad, False]])}
        for pad in [False, True] * 3
    ]
    results = MultiCameraPipeline(batches, "cam", backend="dali", device="cpu")
    assert [bool(batch["cam"][0, 0].any()) for batch in results] == [True, False] * 3
    assert len(built) <= 2


def test_dali_keeps_one_pipeline_with_one_decoder_over_epochs_until_closed(dali, monkeypatch):
    built, build = set(), dali.Pipeline.build
    monkeypatch.setattr(dali.Pipeline, "build", lambda self: built.add(self) or build(self))
    monkeypatch.setattr(dali_graph, "decoder", decoder := Mock(wraps=dali_graph.decoder))
    batches = [{f"cam{n}": encode(pictures(size, seed=n)) for n in range(3)} for size in (4, 2)]
    pipeline = MultiCameraPipeline(batches, "*", backend="dali", device="cpu", seed=0, **EVERYTHING)
    assert [len(list(pipeline)) for _ in range(3)] == [2, 2, 2]
    assert (len(built), decoder.call_count) == (1, 1)
    pipeline.close()
    list(pipeline)
    assert len(built) == 2


def test_dalis_results_do_not_come_by_dlpack_which_synchronises_the_device(dali, monkeypatch):
    monkeypatch.setattr(dali.tensors.TensorCPU, "__dlpack__", lambda *_, **__: 1 / 0)
    backend = DaliBackend(Transfer(torch.device("cpu")), 1, KeptGraphs())
    torch.testing.assert_close(results(backend, jobs()), results(NativeBackend(1, empty), jobs()))


def test_raw_frames_reach_dali_on_a_gpu_by_our_own_pinned_copy():
    moved, transfer, work = [], Transfer(torch.device("cpu")), jobs()[:3]
    transfer.device = torch.device("cuda", 0)
    transfer.move = lambda pixels: moved.append(pixels.data_ptr()) or pixels.to("meta")
    feeds = DaliBackend(transfer, 1, KeptGraphs())._feeds(work, [None] * 3)
    assert moved == [job.frames.pixels.data_ptr() for job in work]
    assert all(feed.frames.is_meta for feed in feeds)


def test_the_selfcheck_passes_and_can_fail(backend, monkeypatch):
    assert backend in check_backend(torch.device("cpu"), backend)
    kind = {"torch": NativeBackend, "dali": DaliBackend}[backend]
    monkeypatch.setattr(kind, "run", lambda self, jobs, outputs: [x.zero_() for x in outputs])
    with pytest.raises(AssertionError, match="levels"):
        check_backend(torch.device("cpu"), backend)


@pytest.mark.gpu
def test_the_selfcheck_on_a_gpu(backend):
    assert "cuda" in check_backend(torch.device("cuda", 0), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("inside", [list, GPUPrefetcher])
@pytest.mark.parametrize("outside", [lambda loader: loader, GPUPrefetcher])
def test_a_slow_consumer_on_a_gpu_sees_the_right_batches(backend, inside, outside):
    batches = [
        {"cam0": pictures(4, 2, seed=n), "cam1": encode(pictures(4, seed=n), "JPEG", subsampling=0)}
        for n in range(24)
    ]
    seen = []
    pipeline = MultiCameraPipeline(inside(batches), "cam*", backend=backend, seed=0, **EVERYTHING)
    for batch in outside(pipeline):
        torch.cuda._sleep(20_000_000)  # the batch is dropped long before it is read
        seen.append({camera: images.clone() for camera, images in batch.items()})
    on_host = MultiCameraPipeline(batches, "cam*", device="cpu", seed=0, **EVERYTHING)
    for result, wanted in zip(seen, on_host, strict=True):
        for camera, images in result.items():
            assert images.is_cuda
            assert gap(levels(images.cpu()), levels(wanted[camera])) < 10
