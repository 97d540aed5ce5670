import numpy as np
import pytest
import torch

from fastpipe import GPUPrefetcher
from fastpipe.batches import tensors
from fastpipe.device.streams import Streams

FORMS = {
    "bool": torch.eye(3) > 0,
    "bfloat16": torch.rand(4, 5).bfloat16().T,
    "scalar": torch.tensor(2.5),
    "empty": torch.ones(0, 3),
    "strided": torch.arange(24).view(4, 6)[::2, 1::2],
    "expanded": torch.arange(3, dtype=torch.uint8).expand(2, 3),
    "channels last": torch.rand(2, 4, 5, 3).permute(0, 3, 1, 2),
    "conjugate": torch.rand(3, dtype=torch.complex128).conj(),
}


@pytest.mark.parametrize("form", FORMS)
def test_pinning_copies_without_torchs_threads(form, monkeypatch):
    source, empty_like = FORMS[form], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: empty_like(tensor))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("it may use every core"))
    pinned = Streams(torch.device("cpu")).pin(source)
    assert pinned.dtype == source.dtype and torch.equal(pinned, source)
    assert pinned.stride() == empty_like(source).stride()


@pytest.mark.filterwarnings("error")
def test_doubles_become_singles_on_a_device_that_has_none(monkeypatch):
    monkeypatch.setattr(tensors, "_WITHOUT_DOUBLES", {"meta"})
    batch = [np.array([0.5, np.inf]), torch.ones(2, dtype=torch.complex128), np.int64([2**40])]
    (moved,) = GPUPrefetcher([batch], "meta")
    assert [each.dtype for each in moved] == [torch.float32, torch.complex64, torch.int64]
    with pytest.raises(ValueError, match="int64"):
        list(GPUPrefetcher([np.array([1.7e9])], "meta"))
