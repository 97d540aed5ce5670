import numpy as np
import pytest
import torch

from fastpipe.reference import DiTPolicy
from fastpipe.reference.resnet import HUB_REPOSITORY
from tests.reference.small import small_policy

# ImageNet's classes for a military uniform, a bow tie, a suit, a mortarboard and a Windsor tie.
FORMAL_DRESS = {652, 457, 834, 667, 906}


def test_imagenet_weights_recognise_a_photograph():
    hub = pytest.importorskip("huggingface_hub")
    safetensors = pytest.importorskip("safetensors.torch")
    cbook = pytest.importorskip("matplotlib.cbook")
    image = pytest.importorskip("PIL.Image")
    try:
        file = hub.hf_hub_download(HUB_REPOSITORY, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    with cbook.get_sample_data("grace_hopper.jpg") as photograph:  # an officer in uniform
        frame = torch.from_numpy(np.array(image.open(photograph).resize((224, 224))))

    policy = DiTPolicy(
        cameras=["cam0"], layers=1, width=8, encoder_weights="imagenet", freeze_encoder=True
    )
    features = policy.cache_features({"cam0": frame[None]})["features"][0, 0]
    weights = safetensors.load_file(file)
    chances = (weights["fc.weight"] @ features + weights["fc.bias"]).softmax(0)
    assert chances.argmax() in torch.tensor(list(FORMAL_DRESS))
    assert chances[list(FORMAL_DRESS)].sum() > 0.5


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_weights_load_from_a_file(tmp_path, name):
    weights = {
        key: torch.randint_like(value, 9).contiguous()
        for key, value in small_policy().encoder.state_dict().items()
    }
    save = (
        torch.save if name.endswith(".pt") else pytest.importorskip("safetensors.torch").save_file
    )
    save({**weights, "fc.bias": torch.zeros(9)}, tmp_path / name)
    loaded = small_policy(encoder_weights=tmp_path / name).encoder.state_dict()
    torch.testing.assert_close(dict(loaded), weights)
    with pytest.raises(ValueError, match=r"no 'conv1\.weight' of shape \(8, 3, 7, 7\)"):
        small_policy(encoder_weights=tmp_path / name, encoder_width=8)


def test_a_mistyped_name_is_explained():
    with pytest.raises(FileNotFoundError, match='"imagenet" or a file'):
        small_policy(encoder_weights="imagnet")


def test_a_file_of_something_else_is_explained(tmp_path):
    deeper = {**small_policy().encoder.state_dict(), "layer1.2.conv1.weight": torch.ones(1)}
    torch.save(deeper, tmp_path / "resnet34.pt")
    (tmp_path / "page.pt").write_text("<html>")
    for name in ("resnet34.pt", "page.pt"):
        with pytest.raises(ValueError, match=f"{name} does not hold"):
            small_policy(encoder_weights=tmp_path / name)
