import numpy as np
import pytest
import torch

from fastpipe import MultiCameraPipeline
from fastpipe.cameras.plan import jobs
from tests.cameras.pictures import draws_for, pictures, run

RANDOM = {"flip": True, "jitter": (0.2, 0.4, 1.5, 0.1)}


def test_draws_are_those_of_the_first_release():
    # A resumed run repeats these. Never update them.
    draws = draws_for((2, 2), (12, 20), "obs/cam0", (3, 1, 7), seed=5, per_frame=True, **RANDOM)
    assert draws.corner.tolist() == [[10, 18], [12, 15], [10, 6], [8, 16]]
    assert draws.flip.tolist() == [True, True, True, True]
    assert np.array(draws[2:])[:, -1] == pytest.approx(
        [1.0995900165, 1.0117623821, 1.7995992276, -0.0037899997], abs=1e-9
    )


def test_draws_cover_their_ranges_evenly_and_independently():
    draws = draws_for((20_000,), (3, 7), **RANDOM)
    for corners, places in zip(draws.corner.T, (4, 8), strict=True):
        assert np.bincount(corners) / 20_000 == pytest.approx([1 / places] * places, abs=0.01)
    assert draws.flip.mean() == pytest.approx(0.5, abs=0.01)
    ranges = [(0.8, 1.2), (0.6, 1.4), (0, 2.5), (-0.1, 0.1)]
    for values, (least, most) in zip(draws[2:], ranges, strict=True):
        fractions = (np.quantile(values, [0, 0.5, 1]) - least) / (most - least)
        assert fractions == pytest.approx([0, 0.5, 1], abs=0.015)
    assert np.abs(np.corrcoef(np.vstack([draws.corner.T, *draws[1:]])) - np.eye(7)).max() < 0.03


def test_every_part_of_the_position_changes_the_draws():
    changes = [{}, {"seed": 1}, {"seed": -1}, {"camera": "other"}]
    changes += [{"mark": mark} for mark in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]]
    drawn = [draws_for((4,), (0, 0), **RANDOM, **change).brightness for change in changes]
    assert len(np.unique(drawn)) == 4 * len(changes)


def test_a_sample_draws_the_same_in_a_shorter_batch_and_beside_other_cameras(backend):
    frames, arguments = pictures(6), {"crop": 16, "backend": backend, **RANDOM}
    alone = run({"cam": frames[:4]}, **arguments)["cam"]
    together = run({"first": frames, "cam": frames}, "*", **arguments)
    torch.testing.assert_close(together["cam"][:4], alone)
    assert not torch.allclose(together["first"], together["cam"], atol=0.01)


@pytest.mark.parametrize("more", [{"padding": 2}, {"resized_crop": (0.2, 1), "rotate": 20}])
def test_batches_that_are_planned_together_draw_as_they_do_alone(more, monkeypatch):
    frames = [pictures(count, 2, seed=count) for count in [3] * 9 + [2, 3, 3]]
    arguments = {"crop": 16, "rot90": True, "per_frame": True, "follow": {1: 0}, **RANDOM, **more}
    pipeline = MultiCameraPipeline([(x, x) for x in frames], 0, device="cpu", seed=0, **arguments)
    together = list(pipeline)
    monkeypatch.setattr(jobs, "_MOST_PLANNED", 0)
    pipeline.set_epoch(0)
    torch.testing.assert_close(together, list(pipeline), rtol=0, atol=0)


@pytest.mark.parametrize("per_frame", [False, True])
def test_frames_of_a_sample_share_a_draw_unless_told_otherwise(backend, per_frame):
    same = pictures(1, 1).expand(4, 3, -1, -1, -1)
    result = run({"cam": same}, backend=backend, crop=16, per_frame=per_frame, **RANDOM)["cam"]
    assert torch.allclose(result[:, 0], result[:, 2], atol=1e-6) != per_frame
    assert not torch.allclose(result[0], result[1], atol=0.01)


def test_evaluation_crops_the_centre_and_nothing_else(backend):
    frames = pictures(4)
    for seed in (0, 1):
        result = run({"cam": frames}, backend=backend, crop=20, train=False, seed=seed, **RANDOM)
        torch.testing.assert_close(result["cam"], frames[:, 2:22, 6:26].movedim(-1, 1) / 255)
