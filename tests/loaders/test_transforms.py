"""`per_sample`, and the check that every `transform=` gets."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import torch

import fastpipe
from fastpipe import FastpipeWarning, per_sample

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
FIRST = torch.arange(8 * 3 * 6 * 6.0).reshape(8, 3, 6, 6)
LAST = FIRST.movedim(1, -1).contiguous()


class RandomHorizontalFlip(torch.nn.Module):
    """As torchvision's behaves."""

    __module__ = "torchvision.transforms.transforms"

    def __init__(self, p=0.5):
        super().__init__()
        self.p = p

    def forward(self, image):
        return image.flip(-1) if torch.rand(1) < self.p else image


@pytest.fixture(autouse=True)
def torchvision_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", ModuleType("torchvision"))


def on_images(function):
    return lambda value: (function(value[0]), value[1])


def labelled(images):
    return torch.utils.data.TensorDataset(images, torch.arange(len(images)))


EVERY_PASS = {
    "preloaded": lambda data, f: list(fastpipe.PreloadedLoader(data, 8, device="cpu", transform=f)),
    "own": lambda data, f: list(fastpipe.DataLoader(data, 8, transform=f)),
    "prefetched": lambda data, f: list(fastpipe.GPUPrefetcher([data[:]], "cpu", transform=f)),
}


@pytest.mark.parametrize("run", EVERY_PASS.values(), ids=EVERY_PASS)
def test_one_draw_for_a_batch_and_flipped_colours_are_caught(run):
    flip = on_images(RandomHorizontalFlip())
    with pytest.warns(FastpipeWarning, match="one draw.*per_sample"):
        run(labelled(FIRST), flip)
    for transform in (flip, per_sample(flip)):
        with pytest.raises(ValueError, match="swaps red and blue"):
            run(labelled(LAST), transform)


def test_a_transform_of_images_that_meets_a_batch_is_told_what_works():
    flip = RandomHorizontalFlip()
    flip.forward = torch.fliplr
    with pytest.raises(TypeError) as caught:
        EVERY_PASS["preloaded"](labelled(FIRST), flip)
    assert "fastpipe.per_sample" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "transform",
    [
        per_sample(RandomHorizontalFlip()),
        RandomHorizontalFlip(),
        lambda batch: batch.add_(np.random.rand()),
        lambda batch: torch.nn.functional.dropout(batch),
    ],
)
def test_a_draw_that_would_be_stored_is_refused(tmp_path, transform):
    with pytest.raises(ValueError, match="One draw would serve every epoch"):
        fastpipe.PreloadedDataset(FIRST, "cpu", transform=transform)
    with pytest.raises(ValueError, match="allow_random=True"):
        fastpipe.to_zarr(FIRST, tmp_path / "x", transform=transform)


def test_a_draw_without_effect_may_be_stored():
    flip = RandomHorizontalFlip(p=1)
    held = fastpipe.PreloadedDataset(FIRST, "cpu", transform=lambda batch: flip(batch.add_(1)))
    assert torch.equal(held[2], FIRST[2].flip(-1) + 1)


def test_a_choice_among_ways_to_mix_needs_whole_batches():
    mix, choice = (
        type(name, (torch.nn.Identity,), {"__module__": "torchvision.transforms.v2"})()
        for name in ("MixUp", "RandomChoice")
    )
    choice.transforms = [mix]
    EVERY_PASS["preloaded"](labelled(FIRST), on_images(choice))
    choice.transforms = [mix, RandomHorizontalFlip()]
    with pytest.warns(FastpipeWarning, match="one draw"):
        EVERY_PASS["preloaded"](labelled(FIRST), on_images(choice))


def test_right_uses_pass_in_silence():
    run, flip = EVERY_PASS["preloaded"], RandomHorizontalFlip()
    clips = FIRST.expand(8, 8, 3, 6, 6)
    run(labelled(clips), on_images(lambda batch: torch.stack([flip(clip) for clip in batch])))
    ((images, _),) = run(labelled(FIRST), on_images(RandomHorizontalFlip(p=1)))
    assert torch.equal(images, FIRST.flip(-1))
    torch.manual_seed(0)
    ((images, _),) = run(labelled(LAST), per_sample(on_images(lambda x: flip(x.movedim(-1, 0)))))
    flipped = (images == FIRST.flip(-1)).flatten(1).all(1)
    assert 0 < flipped.sum() < 8 and torch.equal(images[~flipped], FIRST[~flipped])


def test_per_sample_keeps_the_structure_of_a_batch():
    batch = {"x": {"y": FIRST[:2]}, "task": ["a", "b"], "words": [["c", "d", "e"], ["f", "g", "h"]]}
    seen = []
    result = per_sample(lambda sample: seen.append(sample) or sample)(batch)
    assert (seen[1]["task"], seen[1]["words"]) == ("b", ["f", "g", "h"])
    assert torch.equal(result.pop("x")["y"], batch.pop("x")["y"]) and result == batch
    assert torch.equal(pickle.loads(pickle.dumps(per_sample(torch.sum)))(LAST), LAST.sum((1, 2, 3)))


def test_per_sample_refuses_what_it_cannot_split():
    with pytest.raises(ValueError, match=r"batch\[0\]: 8, batch\[1\]: 2"):
        per_sample(tuple)([FIRST, FIRST[:2]])
    with pytest.raises(TypeError, match="returned None"):
        per_sample(lambda sample: None)(FIRST)
