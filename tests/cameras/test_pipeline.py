import gc
import json
import pickle
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import fastpipe
from fastpipe import GPUPrefetcher, MultiCameraPipeline
from fastpipe.batches.nested import map_leaves
from tests.cameras.pictures import encode, pictures, run
from tests.device.simulator import SimulatedDevice
from tests.device.support import installed

STATE = Path(__file__).parent / "fixtures" / "state_v1.json"
RANDOM = {"crop": 20, "flip": True, "jitter": 0.3}


def batches(sizes=(4, 4, 4, 2)):
    return [
        {
            "cam0": pictures(size, 2, seed=number),
            "cam1": encode(pictures(size, 2, seed=number + 9)),
            "cam0_is_pad": torch.zeros(size, 2, dtype=torch.bool),
            "action": torch.full((size, 3), number),
        }
        for number, size in enumerate(sizes)
    ]


def pipeline(loader=None, seed=0, **arguments):
    return MultiCameraPipeline(
        batches() if loader is None else loader,
        "cam*",
        device="cpu",
        seed=seed,
        **RANDOM | arguments,
    )


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_other_values_pass_through_a_nested_batch(backend):
    Step = namedtuple("Step", "obs label")
    state, names = torch.arange(4), ["a", "b", "c", "d"]
    batch = Step({"rgb": {"top": pictures(4)}, "wrist": pictures(4), "state": state}, names)
    result = run(batch, ["0/rgb/top", "wrist"], backend=backend)
    assert result.obs["rgb"]["top"].shape == result.obs["wrist"].shape == (4, 3, 24, 32)
    assert result.obs["state"] is state
    assert result.label == names
    assert batch.obs["wrist"].dtype == torch.uint8


def test_positions_count_from_the_top_of_a_tuple():
    image, (other,) = run([pictures(2), (torch.ones(2),)], 0)
    assert (image.shape, other.tolist()) == ((2, 3, 24, 32), [1, 1])
    for lone in (pictures(2), encode(pictures(2))):
        assert run(lone, [0]).shape == (2, 3, 24, 32)
    with pytest.raises(ValueError, match="Make it a dict"):
        run(encode(pictures(3, 2)), 0)


def test_a_preloaded_dataset_gets_new_augmentation_each_epoch(backend):
    loader = fastpipe.PreloadedLoader((pictures(10), torch.arange(10)), 10, device="cpu")
    augmented = MultiCameraPipeline(
        loader, [0], padding=4, flip=True, backend=backend, device="cpu"
    )
    (first, labels), (second, _) = (next(iter(augmented)) for _ in range(2))
    assert labels.tolist() == list(range(10))
    assert first.shape == second.shape == (10, 3, 24, 32)
    assert not torch.equal(first, second)


def test_settings_by_camera(backend):
    batch = {name: pictures(2) for name in ("wrist_left", "wrist_right", "top")}
    result = run(
        batch,
        "*",
        backend=backend,
        resize={"wrist*": 12, "wrist_right": (10, 14)},
        jitter={"wrist_left": {"hue": 0.1}, "top": None},
        mean={"top": 0.5},
    )
    assert [image.shape[2:] for image in result.values()] == [(12, 12), (10, 14), (24, 32)]
    torch.testing.assert_close(result["top"], batch["top"].movedim(-1, 1) / 255 - 0.5)


def test_stack_holds_the_cameras_in_the_order_given(backend):
    (batch,) = batches([3])
    apart = run(batch, "cam*", backend=backend, **RANDOM)
    result = run(batch, ["cam1", "cam*"], backend=backend, stack="images", **RANDOM)
    assert list(result) == ["cam0_is_pad", "action", "images"]
    assert result["images"].is_contiguous()
    torch.testing.assert_close(result["images"], torch.stack([apart["cam1"], apart["cam0"]], 1))


@pytest.mark.parametrize(
    ("shape", "cameras", "wanted"),
    [
        (lambda x: {"obs": {"a": x, "b": x}, "y": 1}, "obs/*", {"y": 1, "images": 0}),
        (lambda x: ({"a": x, "b": x, "y": 1}, 2), ["a", "b"], ({"y": 1, "images": 0}, 2)),
        (lambda x: [1, x, 2, x], [1, 3], [1, 0, 2]),
    ],
)
def test_where_the_stack_goes(shape, cameras, wanted):
    result = run(shape(pictures(3)), cameras, stack="images")
    is_stack = lambda leaf: getattr(leaf, "shape", None) == (3, 2, 3, 24, 32)  # noqa: E731
    assert map_leaves(lambda x: 0 if is_stack(x) else x, result) == wanted


def test_a_namedtuple_keeps_its_type_around_a_stack():
    Step = namedtuple("Step", "obs label")
    result = run(Step({"a": pictures(3), "b": pictures(3)}, 1), ["a", "b"], stack="images")
    assert result.obs["images"].shape == (3, 2, 3, 24, 32)


def test_epochs_differ_and_repeat_and_kept_batches_stay_intact(backend):
    # Large enough for the output's memory to be recycled, and with a short batch first.
    loader = pipeline(batches([2, 4, 4, 1]), backend=backend, resize=72, crop=64)
    kept, copies = [], []
    for batch in loader:
        kept.append(batch["cam1"][1:])
        copies.append(batch["cam1"][1:].clone())
    assert len(loader) == len(kept) == 4
    assert not torch.equal(next(iter(loader))["cam1"][1:], kept[0])
    loader.set_epoch(0)
    for batch, copy in zip(loader, copies, strict=True):
        assert_same(batch["cam1"][1:], copy)
        batch["cam1"].zero_()
    del loader
    gc.collect()
    assert_same(kept, copies)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: GPUPrefetcher(x, "cpu")])
def test_resume_repeats_the_augmentation(backend, wrap):
    unbroken = wrap(pipeline(backend=backend))
    unbroken.set_epoch(2)
    iterator = iter(unbroken)
    next(iterator)
    resumed = wrap(pipeline(backend=backend))
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    assert_same(list(resumed), list(iterator))
    assert_same(list(resumed), list(unbroken))


def test_a_saved_state_still_resumes():
    saved = json.loads(STATE.read_text(encoding="utf-8"))
    loader = pipeline(seed=7, flip={"cam0": True})
    loader.load_state_dict(saved["state"])
    means = [float(batch[camera].mean()) for batch in loader for camera in ("cam0", "cam1")]
    assert means == pytest.approx(saved["means"], abs=1e-4)


def test_a_state_with_other_augmentation_is_refused():
    state, other = pipeline().state_dict(), pipeline(seed=1, crop=18)
    with pytest.raises(ValueError, match=r"seed was 0 and is 1; crop was \[20, 20\]"):
        other.load_state_dict(state)
    other.load_state_dict(state, strict=False)
    state["augmentation"][0]["version"] = 3
    with pytest.raises(ValueError, match="Upgrade fastpipe"):
        other.load_state_dict(state, strict=False)


def test_no_seed_follows_torchs_and_a_state_brings_its_own():
    def seeded(seed):
        torch.manual_seed(seed)
        return pipeline(seed=None)

    first, other = seeded(1), seeded(2)
    assert seeded(1).state_dict() == first.state_dict() != other.state_dict()
    other.load_state_dict(first.state_dict())
    assert_same(list(other), list(first))


def test_nested_pipelines_keep_their_own_states():
    def nested(seed):
        return MultiCameraPipeline(MultiCameraPipeline(batches(), "cam0", seed=seed), "cam1")

    nested(1).load_state_dict(state := nested(1).state_dict())
    with pytest.raises(ValueError, match="seed was 1 and is 2"):
        nested(2).load_state_dict(state)


def test_it_works_ahead_of_the_consumer():
    third_was_read = threading.Event()

    def source():
        yield from batches([2, 2])
        third_was_read.set()

    with closing(iter(pipeline(source()))) as iterator:
        next(iterator)
        assert third_was_read.wait(20)


@pytest.mark.parametrize("resize", [None, 200])
def test_tiny_preloaded_batches_need_no_thread_after_the_first_pass(resize):
    loader = pipeline(
        fastpipe.PreloadedLoader({"cam": pictures(24)}, 2, device="cpu"), resize=resize
    )
    first, before = list(loader), set(threading.enumerate())
    loader.set_epoch(0)
    iterator = iter(loader)
    again = [next(iterator)]
    assert bool(set(threading.enumerate()) - before) == bool(resize)
    assert_same([*again, *iterator], first)


def test_results_are_written_straight_into_the_next_stages_memory(backend):
    made = []

    def allocate(shape, dtype):
        made.append(torch.empty(shape, dtype=dtype))
        return made[-1]

    with closing(pipeline(backend=backend, stack="images").open_pass(allocate)) as opened:
        assert next(opened)[1]["images"] is made[0]


def test_a_prefetcher_copies_each_result_once_and_pins_nothing(backend):
    with installed(SimulatedDevice()) as gpu:
        cameras = [{"cam0": batch["cam0"], "cam1": batch["cam1"]} for batch in batches()]
        loader = GPUPrefetcher(pipeline(cameras, backend=backend, stack="images"), "cpu")
        seen = [gpu.read_later(batch["images"]) for batch in loader]
        gpu.finish()
    assert (gpu.copies, gpu.pins, gpu.faults) == (4, 0, [])
    assert_same(seen, [batch["images"] for batch in pipeline(backend=backend, stack="images")])


def test_ranks_draw_differently_and_each_resumes_from_one_state():
    def on_rank(rank):
        same = {"cam": pictures(1).repeat(24, 1, 1, 1)}
        return pipeline(fastpipe.PreloadedLoader(same, 4, device="cpu", rank=rank, world_size=2))

    first, second = (list(on_rank(rank)) for rank in (0, 1))
    assert not torch.allclose(first[0]["cam"], second[0]["cam"], atol=0.01)
    saver, resumed = on_rank(0), on_rank(1)
    next(iter(saver))
    resumed.load_state_dict(saver.state_dict())
    assert_same(list(resumed), second[1:])


def test_a_break_leaves_no_threads(backend):
    def threads_after_a_break():
        next(iter(loader))
        return psutil.Process().num_threads()

    loader = pipeline(backend=backend, threads=4)
    gc.disable()  # the pipeline must go with its pass, and not wait for a collection
    try:
        counts = [threads_after_a_break() for _ in range(8)]
    finally:
        gc.enable()
    assert min(counts[4:]) <= counts[0] + 2
    assert not [thread for thread in threading.enumerate() if thread.name == "fastpipe-ahead"]


def test_it_can_be_pickled_after_use(backend):
    loader = pipeline(backend=backend)
    list(loader)
    assert_same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_auto_is_torch_on_a_cpu_and_dali_on_cuda(dali, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "backend='torch'" in repr(pipeline())
    assert "backend='dali'" in repr(MultiCameraPipeline([], "cam"))
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert MultiCameraPipeline([], "cam").backend == "torch"
    with pytest.raises(ImportError, match=r'pip install "\.\[dali-cuda13\]"'):
        MultiCameraPipeline([], "cam", backend="dali")


def test_making_one_leaves_cuda_alone_so_that_the_process_can_still_fork(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("CUDA was woken"))
    assert len(GPUPrefetcher(MultiCameraPipeline([1], "cam"))) == 1


def test_raw_frames_need_no_extras_and_encoded_ones_name_theirs():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["PIL", "simplejpeg", "nvidia.dali", "imagecodecs"]))
import torch, fastpipe
for frames in torch.zeros(2, 9, 9, 3, dtype=torch.uint8), {encode(pictures(1), "JPEG")!r}:
    print(next(iter(fastpipe.MultiCameraPipeline([frames], 0, resize=8, jitter=0.1))).shape)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "torch.Size([2, 3, 8, 8])\n"
    assert 'pip install ".[images]"' in result.stderr


def test_mean_and_std_may_both_be_in_levels():
    in_levels, in_fractions = (
        pipeline(mean=(51, 102, 0), std=51),
        pipeline(mean=(0.2, 0.4, 0), std=0.2),
    )
    assert_same(list(in_levels), list(in_fractions))
    for mixed in ({"mean": (123.7, 116.3, 103.5)}, {"mean": 0.5, "std": 58}):
        with pytest.raises(ValueError, match="levels by 255"):
            list(pipeline(**mixed))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cameras": "cam2"}, "matches nothing.*Did you mean 'cam"),
        ({"cameras": []}, "cameras is empty"),
        ({"cameras": -1}, "position must be a whole number"),
        ({"crop": {"wrist": 8}}, "crop names 'wrist', which is not one of the cameras"),
        ({"jitter": {"brigtness": 0.1}}, "Did you mean 'brightness'"),
        ({"jitter": {"hue": 0.1, "sat": 0.1}}, "'sat' is not known"),
        ({"jitter": {"hue": 30}}, "from 0 to 0.5"),
        ({"jitter": (0.8, 1.2)}, "one strength"),
        ({"jitter": float("nan")}, "0 or more"),
        ({"crop": 0.9}, "whole number"),
        ({"resize": (1, 2, 3)}, r"\(height, width\)"),
        ({"resize": 10**6}, "limited to"),
        ({"std": (1, 0, 1)}, "above 0"),
        ({"mean": "imagenet"}, "one finite number, or three"),
        ({"flip": 2}, "from 0 to 1"),
        ({"rotate": True}, "degrees"),
        ({"rotate": (20, 10)}, "degrees"),
        ({"rotate": float("inf")}, "0 or more"),
        ({"rot90": True}, "needs square"),
        ({"resized_crop": 224}, "shares of the frame's area"),
        ({"resized_crop": (224, 224)}, "with crop for the size"),
        ({"resized_crop": (0, 1)}, "above 0"),
        ({"follow": ["cam1"]}, "follow must give"),
        ({"follow": {"dept": "cam0"}}, "follow names 'dept', which matches nothing"),
        ({"follow": {"action": "cam*"}}, "exactly one of cameras"),
        ({"follow": {"cam0": "cam0"}}, "no follower itself"),
        ({"follow": {"action": "cam0"}}, "decoded maps"),
        ({"follow": {"cam1": "cam0"}}, "decoded maps"),
        ({"bgr": "no"}, "True or False"),
        ({"channels": 2}, "1 .grey. or 3"),
        ({"fit": "fill", "resize": 8}, "Choices: 'stretch', 'cover', 'contain'"),
        ({"fit": "cover"}, "give resize too"),
        ({"layout": "NCHW"}, "Did you mean 'CHW'"),
        ({"backend": "cuda"}, "Choices: 'auto', 'dali', 'torch'"),
        ({"dtype": torch.uint8}, "dtype must be"),
        ({"stack": True}, "stack must be a name"),
        ({"stack": "action"}, "a key of the batch already"),
        ({"stack": "images", "crop": {"cam0": 8}}, "cannot be stacked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(batches([2])[0], **{"cameras": "cam*", **arguments})
