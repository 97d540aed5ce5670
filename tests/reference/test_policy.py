import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD, DiTPolicy, TrainingStep
from tests.reference.small import CAMERAS, random_batch, small_policy


def seeded_loss(policy, batch):
    torch.manual_seed(3)
    return policy.loss(batch)


def test_the_default_policy_is_the_stated_one():
    policy = DiTPolicy().eval()
    assert 49e6 < sum(parameter.numel() for parameter in policy.parameters()) < 51e6
    assert sum(parameter.numel() for parameter in policy.encoder.parameters()) == 11_176_512
    batch = random_batch(size=1, side=128)
    batch["action_is_pad"][:] = False
    assert policy.sample(batch).shape == (1, 50, 14)
    # adaLN-Zero: an untrained policy predicts zeros.
    torch.testing.assert_close(policy.loss(batch), batch["action"].square().mean())


def test_padded_actions_have_no_effect():
    policy, batch = small_policy(), random_batch()
    poisoned = batch["action"].masked_fill(batch["action_is_pad"][..., None], torch.nan)
    assert seeded_loss(policy, {**batch, "action": poisoned}) == seeded_loss(policy, batch)


def test_the_loss_is_the_mean_over_real_steps():
    policy, batch = small_policy(), random_batch()
    torch.nn.init.zeros_(policy.transformer.project.weight)
    torch.nn.init.ones_(policy.transformer.project.bias)
    errors = (batch["action"] - 1).square()
    torch.testing.assert_close(policy.loss(batch), errors[~batch["action_is_pad"]].mean())
    assert policy.loss({**batch, "action_is_pad": torch.ones(3, 50, dtype=torch.bool)}) == 0
    del batch["action_is_pad"]
    torch.testing.assert_close(policy.loss(batch), errors.mean())


def test_every_form_of_input_gives_the_same_loss():
    policy, batch = small_policy(freeze_encoder=True), random_batch()
    rest = {name: value for name, value in batch.items() if name not in CAMERAS}
    mean, std = torch.tensor(IMAGENET_MEAN), torch.tensor(IMAGENET_STD)
    floats = {name: ((batch[name] / 255 - mean) / std).permute(0, 3, 1, 2) for name in CAMERAS}
    cached = policy.cache_features(batch)
    assert set(cached) == {"features", *rest}
    for form in (
        floats,
        {"images": torch.stack(list(floats.values()), dim=1)},
        {"images": torch.stack([batch[name] for name in CAMERAS], dim=1)},
        cached,
    ):
        torch.testing.assert_close(seeded_loss(policy, rest | form), seeded_loss(policy, batch))


@pytest.mark.parametrize("name", [*CAMERAS, "state"])
def test_each_input_changes_its_own_sample_only(name):
    policy, batch = small_policy().eval(), random_batch()
    before = policy.sample(batch, torch.Generator().manual_seed(0))
    batch[name][1] = 0
    after = policy.sample(batch, torch.Generator().manual_seed(0))
    assert (before != after).flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_encoder_keeps_its_weights_and_statistics(frozen):
    policy = small_policy(freeze_encoder=frozen).eval().train()
    before = copy.deepcopy(policy.state_dict())
    TrainingStep(policy, learning_rate=1e-2)(random_batch())
    same = {name for name, value in policy.state_dict().items() if value.equal(before[name])}
    assert same == {name for name in before if frozen and name.startswith("encoder.")}


def test_the_fused_optimiser_takes_the_same_steps():
    policies = [small_policy(), small_policy()]
    for policy, fused in zip(policies, (True, False), strict=True):
        torch.manual_seed(0)
        TrainingStep(policy, learning_rate=1e-2, fused=fused)(random_batch())
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict())


def test_bf16_gives_nearly_the_same_loss():
    losses = []
    for bf16 in (False, True):
        step = TrainingStep(small_policy(), bf16=bf16)
        losses.append(step(random_batch()).item())
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


def test_a_step_calls_the_encoder_once_and_never_reads_the_device():
    # A meta tensor has no values, so .item(), bool(), .tolist() and mask indexing all raise.
    policy = small_policy().to("meta")
    batch = {name: value.to("meta") for name, value in random_batch().items()}
    seen = []
    policy.encoder.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    policy.loss(batch).backward()
    assert seen == [12]
    assert policy.sample(batch).shape == (3, 50, 14)


def test_the_training_step_reads_no_value_back():
    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            operations.append(str(function))
            return function(*arguments, **(keywords or {}))

    step, batch = TrainingStep(small_policy()), random_batch()
    with Recorder():
        step(batch)
    assert any("_fused_adamw" in name for name in operations)
    assert not [name for name in operations if "_local_scalar_dense" in name or "nonzero" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_step_does_not_synchronise(compile):
    step = TrainingStep(small_policy().cuda(), compile=compile)
    batch = {name: value.cuda() for name, value in random_batch().items()}
    losses = [step(batch) for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses.append(step(batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": torch.zeros(3, 14)}, r'windows=\{"action": range\(50\)\}'),
        ({"state": torch.zeros(3, 2, 14)}, r"'state' as \(B, 14\)"),
        ({"images": torch.zeros(3, 4, 32, 32, 3)}, "normalised float"),
        ({"images": torch.zeros(3, 4, 2, 32, 32, 3).byte()}, "one frame"),
        ({"images": torch.zeros(3, 2, 3, 32, 32)}, "each of 4 cameras"),
        ({"features": torch.zeros(3, 4, 7)}, r"'features' as \(B, 4, 32\)"),
    ],
)
def test_a_wrong_batch_is_explained(change, message):
    with pytest.raises(ValueError, match=message):
        small_policy().loss(random_batch() | change)


def test_other_mistakes_are_explained():
    with pytest.raises(KeyError, match="no 'wrist'"):
        small_policy(cameras=["wrist"]).loss(random_batch())
    with pytest.raises(ValueError, match="multiple of heads"):
        small_policy(heads=5)
    with pytest.raises(RuntimeError, match="freeze_encoder=True"):
        small_policy().cache_features(random_batch())


@pytest.mark.parametrize("width", [1, 4, 7, 12])
def test_a_narrow_encoder_has_the_gradients_that_float64_gives(width):
    torch.set_num_threads(2)  # on which oneDNN's strided 1x1 kernel is wrong without crashing
    encoder, images = small_policy(encoder_width=width).encoder.eval(), torch.randn(12, 32, 32, 3)
    gradients = []
    for dtype in (torch.float32, torch.float64):
        features = encoder.to(dtype)(images.to(dtype).permute(0, 3, 1, 2))
        gradients.append(torch.autograd.grad(features.square().sum(), [*encoder.parameters()]))
    for single, double in zip(*gradients, strict=True):
        assert (single - double).norm() <= 0.01 * double.norm()
    shortcut, maps = encoder.layer2[0].downsample[0], torch.randn(2, width, 5, 5).double()
    torch.testing.assert_close(shortcut(maps), torch.conv2d(maps, shortcut.weight, stride=2))
