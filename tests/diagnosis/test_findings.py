import re

import pytest

from fastpipe.diagnosis.measure.measurements import (
    LargerBatch,
    ModuleTime,
    Synchronisation,
)
from fastpipe.diagnosis.report.result import report_on
from tests.diagnosis.given import given, images, ms

ADAMW = {"optimizer": "AdamW", "optimizer_operations": 400, "optimizer_seconds": 0.008}
ITEM = Synchronisation(".item()", "train.py", 41, "total += loss.item()", 1.0)
GIB = 2**30


def slow_loader(loader, batch=(), **others):
    setup = {"loader": loader, "batch": list(batch)}
    return given(100, 20, 20, busy=18, alone=80, batch_size=64, setup=setup, **others)


def quick_loader(loader, batch=(), **others):
    setup = {"loader": loader, "batch": list(batch)}
    return given(20.2, 20, 20, busy=18, alone=8, batch_size=64, setup=setup, **others)


def preloadable(**settings):
    return slow_loader(SMALL | settings, [images()], free_memory=8 * GIB)


def slow_copy(*batch):
    return given(51, 50, 10, busy=9, setup={"batch": list(batch)})


def launch_bound(**others):
    return given(ms(21, 2), 20, 20, busy=4, batch_size=2, **others)


def encoder(frozen):
    names = ("encoder", "encoder.stem")
    return [ModuleTime(name, "ResNet", 10**6, 0.01, 0.0, frozen) for name in names]


def policy(share):
    def module(name, share, is_first):
        return ModuleTime(name, "Net", 10, 0.006 * share, 0.012 * share, is_first=is_first)

    return [
        module("policy", 1, True),
        module("policy.encoder", share, True),
        module("policy.encoder.stem", share / 2, True),
        module("policy.head", 1 - share, False),
    ]


CHUNKED = {"kind": "ChunkLoader"}
SMALL = {"num_workers": 7, "samples": 1000}
ON_CUDA = {"cores": 8, "accelerator": "cuda"}
# The name, measurements that earn the finding, part of its line, and a near miss.
CASES = [
    ("too-many-workers", quick_loader({"num_workers": 32}), "num_workers=7",
     quick_loader({"num_workers": 8})),
    ("too-few-workers", slow_loader({"num_workers": 0}), "num_workers=7",
     quick_loader({"num_workers": 0})),
    ("too-few-workers", slow_loader({"num_workers": 2}), "num_workers=7",
     given(1.3, 1.1, busy=0.1, alone=0.1, setup={"loader": {"num_workers": 0}})),
    ("workers-restart", slow_loader({"num_workers": 7}, restart=0.03), "persistent_workers=True",
     slow_loader({"num_workers": 7, "persistent_workers": True}, restart=0.03)),
    ("slow-loader", slow_loader({"num_workers": 0}), "open_arrays(", quick_loader({})),
    ("slow-loader", slow_loader(SMALL, restart=0.03), "LeRobotDataset(",
     slow_loader(SMALL, restart=0.079)),
    ("preload", slow_loader(SMALL, [images()], free_memory=8 * GIB), "PreloadedLoader",
     slow_loader(SMALL, [images()], free_memory=GIB // 2)),
    ("preload", preloadable(), "per_sample(", preloadable(kind="PreloadedLoader")),
    ("slow-loader", given(ms(200, 160), 150, busy=140), "to_zarr(",
     given(ms(200, 160), 150, busy=140, waiting=0.001)),
    ("decoded-dir", slow_loader(CHUNKED), "decoded_dir=", slow_loader({})),
    ("decoded-dir", slow_loader(CHUNKED), "decoded_dir=",
     slow_loader(CHUNKED | {"decoded_dir": True})),
    ("small-batch", launch_bound(), "batch_size=8", launch_bound(larger_batch_failed=True)),
    ("small-batch", launch_bound(), "batch_size=8",
     launch_bound(larger_batches=[LargerBatch(4, ms(80))])),
    ("costly-encoder", launch_bound(modules=policy(0.68)), "requires_grad_(False)",
     launch_bound(modules=policy(0.2))),
    ("slow-loader", slow_loader(CHUNKED), "py-spy", quick_loader(CHUNKED)),
    ("loader-contention", slow_loader({}, waiting=0.001), "to_zarr", slow_loader({})),
    ("loader-contention", slow_loader({"kind": "DataLoader", "num_workers": 7}, waiting=0.001),
     "to_zarr", slow_loader({"kind": "list"}, waiting=0.001)),
    ("unpinned", slow_copy(images()), "pin_memory=True", slow_copy(images(pinned=True))),
    ("copy-not-overlapped", slow_copy(images()), "GPUPrefetcher", quick_loader({}, [images()])),
    ("float-images", slow_copy(images()), "/ 255", slow_copy(images("uint8"))),
    ("float-images", slow_copy(images(shape=(64, 128, 128, 3))), "/ 255",
     slow_copy(images(shape=(64, 48, 32, 32)))),
    ("many-operations", launch_bound(), "reduce-overhead", quick_loader({})),
    ("many-operations", launch_bound(trace={"compiled": True}), "graph_breaks",
     launch_bound(trace={"operations": 20})),
    ("host-work", launch_bound(trace={"operations": 20}), "py-spy", launch_bound()),
    ("unfused-optimizer", launch_bound(trace=ADAMW), "AdamW(..., fused=True)",
     launch_bound(trace={**ADAMW, "optimizer_fused": True})),
    ("larger-batch", launch_bound(larger_batches=[LargerBatch(4, ms(22))]), "batch_size=8",
     launch_bound(larger_batches=[LargerBatch(4, ms(79))])),
    ("synchronisation", launch_bound(synchronisations=[ITEM]), "detach", launch_bound()),
    ("frozen-module", launch_bound(modules=encoder(True)), "transform=encode",
     launch_bound(modules=encoder(False))),
    ("model-on-cpu", given(9, 9, busy=8, on="cpu", setup={"machine": ON_CUDA}), '.to("cuda")',
     given(9, 9, busy=8, on="cpu")),
    ("model-on-cpu", launch_bound(setup={"machine": ON_CUDA, "model": {"devices": "cpu, cuda:0"}}),
     '.to("cuda")', launch_bound(setup={"machine": ON_CUDA, "model": {"devices": "cuda:0"}})),
    ("batch-on-cpu", launch_bound(batch_refused_on_device=True), ".to(device", launch_bound()),
    ("shared-cpu", launch_bound(crowded=True), "top", launch_bound()),
    ("shared-gpu", launch_bound(other_gpu_processes=1), "nvidia-smi", launch_bound()),
    ("anomaly-detection", launch_bound(setup={"flags": {"anomaly_detection": True}}), "(False)",
     launch_bound(setup={"flags": {"anomaly_detection": False}})),
    ("launch-blocking", launch_bound(setup={"environment": {"CUDA_LAUNCH_BLOCKING": "1"}}),
     "unset", launch_bound(setup={"environment": {"CUDA_LAUNCH_BLOCKING": "0"}})),
    ("busy-device", quick_loader({}), "autocast", launch_bound()),
    ("busy-device", given(9, 9, busy=8, setup={"flags": {"autocast": "float16"}}), "compile",
     launch_bound()),
    ("shared-cpu", given(9, 9, busy=8, on="cpu", crowded=True, setup={"flags": {"threads": 1}}),
     "top", launch_bound()),
]  # fmt: skip


def named(measured, name):
    return [finding for finding in report_on(measured).findings if finding.name == name]


@pytest.mark.parametrize(("name", "earned", "line", "near_miss"), CASES, ids=[c[0] for c in CASES])
def test_a_finding_appears_only_where_it_is_earned(name, earned, line, near_miss):
    (finding,) = named(earned, name)
    assert line in finding.change
    assert not named(near_miss, name)


def test_findings_are_ranked_by_gain_with_the_unmeasured_last():
    measured = launch_bound(
        trace=ADAMW, larger_batches=[LargerBatch(2, ms(20))], other_gpu_processes=1
    )
    findings = report_on(measured).findings
    assert [(finding.name, finding.gain) for finding in findings] == [
        ("many-operations", pytest.approx(21 / 5)),
        ("larger-batch", pytest.approx(21 / 11)),
        ("unfused-optimizer", pytest.approx(21 / (21 - 20 / 3))),
        ("shared-gpu", None),
    ]


def test_fastpipe_is_not_recommended_where_the_loader_is_innocent():
    measured = quick_loader(SMALL, [images()], free_memory=80 * GIB)
    findings = report_on(measured).findings
    assert findings
    assert not any("fastpipe" in finding.change for finding in findings)


def test_a_synchronisation_names_its_file_and_line():
    (finding,) = named(launch_bound(synchronisations=[ITEM]), "synchronisation")
    assert "train.py:41" in finding.title
    assert "total += loss.item()" in finding.detail


@pytest.mark.parametrize("measured", [case[1] for case in CASES], ids=[c[0] for c in CASES])
def test_advice_to_store_anything_warns_of_freezing_an_augmentation(measured):
    for finding in report_on(measured).findings:
        stores = "to_zarr" in finding.change or "PreloadedLoader(dataset" in finding.change
        assert ("kept for ever" in finding.detail) == stores
        assert ("without random augmentation" in finding.change) == stores


def test_our_first_user_hears_of_the_batch_and_the_encoder():
    text = " ".join(str(report_on(given(5000, 5000, busy=4900, on="cpu", batch_size=2))).split())
    assert "A batch has only 2 samples" in text
    assert "0.4 samples a second" in text
    (finding,) = named(launch_bound(modules=policy(0.68)), "costly-encoder")
    assert finding.title.startswith("68% of the model's time goes to policy.encoder")
    assert "cached" in finding.detail


@pytest.mark.parametrize("measured", [case[1] for case in CASES], ids=[c[0] for c in CASES])
def test_a_report_is_in_plain_words(measured):
    report = report_on(measured)
    prose = [report.reason, *(it.title + it.detail for it in report.findings)]
    assert not re.search(r"\b(launch\w*|host|kernels?)\b", " ".join(prose))
    assert not re.search(r"GIL|[Rr]eplay", str(report))


def test_no_more_workers_are_advised_than_the_step_can_use():
    setup = {"loader": {"num_workers": 0, "samples": 10**9}, "machine": {"cores": 128}}
    (finding,) = named(given(100, 20, 20, busy=18, alone=80, setup=setup), "too-few-workers")
    assert "num_workers=8)" in finding.change
    assert "IterableDataset" not in finding.detail


def test_advice_that_could_change_the_samples_says_so():
    (workers,) = named(slow_loader({"num_workers": 0}), "too-few-workers")
    assert "get_worker_info" in workers.detail
    assert workers.change.startswith("#")
    (restart,) = named(slow_loader({"num_workers": 7}, restart=0.03), "workers-restart")
    assert "set_epoch" in restart.detail
