"""One optimiser step, shared by the trainer and the benchmarks."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fastpipe.loaders.ranks import has_process_group
from fastpipe.reference.policy import Batch, DiTPolicy


class TrainingStep:
    """Call it with a batch on the policy's device. It never waits for that device."""

    def __init__(
        self,
        policy: DiTPolicy,
        *,
        learning_rate: float = 1e-4,
        fused: bool = True,
        bf16: bool | None = None,
        compile: bool = False,
    ) -> None:
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self._device = trained[0].device
        on_cuda = self._device.type == "cuda"
        if bf16 is None:  # emulated bfloat16, as on most CPUs, is slower than float32
            bf16 = on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self._bf16 = bf16
        # `None` is PyTorch's own default; `False` would also turn off its foreach kernels.
        self.optimizer = torch.optim.AdamW(trained, lr=learning_rate, fused=fused or None)
        self._loss: Callable[[Batch], Tensor] = policy
        if has_process_group():
            self._loss = DistributedDataParallel(policy, gradient_as_bucket_view=True)
        if compile:
            self._loss = torch.compile(self._loss, mode="reduce-overhead" if on_cuda else None)

    def __call__(self, batch: Batch) -> Tensor:
        """Train on `batch`, and return its loss, still on the device."""
        # Not `enabled=False`, which raises on a device that has no autocast.
        with torch.autocast(self._device.type, torch.bfloat16) if self._bf16 else nullcontext():
            loss = self._loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach().clone()  # a CUDA graph overwrites its outputs on the next step
