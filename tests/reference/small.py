import torch

from fastpipe.reference import DiTPolicy

SMALL = {"encoder_width": 4, "camera_features": 16, "width": 32, "layers": 1, "heads": 2}
CAMERAS = ["cam0", "cam1", "cam2", "cam3"]


def small_policy(**arguments):
    """With no gate at zero, so that every input has an effect from the start."""
    torch.manual_seed(0)
    policy = DiTPolicy(**{**SMALL, **arguments})
    for parameter in policy.transformer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return policy


def random_batch(size=3, side=32, horizon=50):
    random = torch.Generator().manual_seed(1)
    shape = (size, side, side, 3)
    return {
        **{name: torch.randint(256, shape, generator=random).byte() for name in CAMERAS},
        "state": torch.randn(size, 14, generator=random),
        "action": torch.randn(size, horizon, 14, generator=random),
        "action_is_pad": torch.arange(horizon) >= torch.linspace(1, horizon, size)[:, None],
    }
