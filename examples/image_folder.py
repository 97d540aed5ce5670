"""A classifier on a folder of image files, decoded once into Zarr. Needs the `images` extra.

    python examples/image_folder.py [FOLDER]

FOLDER has one subfolder for each class. Without it, some pictures are made in the current folder.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import fastpipe


class ImageFolder(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.classes = sorted(folder.name for folder in root.iterdir() if folder.is_dir())
        self.files = [
            (file, label)
            for label, name in enumerate(self.classes)
            for file in sorted((root / name).iterdir())
            if file.suffix.lower() in (".jpg", ".jpeg", ".png")
        ]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        file, label = self.files[index]
        with Image.open(file) as image:
            return image.convert("RGB").resize((48, 48)), label  # fixed work only: it is done once


def make_pictures(root: Path) -> Path:
    for number in range(300):
        pixels = np.random.default_rng(number).integers(0, 160, (64, 64, 3), np.uint8)
        pixels[..., number % 3] += 90
        folder = root / ("red", "green", "blue")[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return root


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path)
folder = parser.parse_args().folder or make_pictures(Path("pictures"))
pictures, store = ImageFolder(folder), Path(f"{folder.resolve().name}.zarr")

# These lines replace DataLoader(pictures, 32, shuffle=True) and its per-sample augmentation.
if not store.exists():
    fastpipe.to_zarr(pictures, store, num_workers=2)
loader = fastpipe.ChunkLoader(store, batch_size=32, shuffle=True)
loader = fastpipe.MultiCameraPipeline(loader, 0, crop=40, flip=True, mean=0.5, std=0.25)

model = nn.Sequential(
    nn.Conv2d(3, 16, 3, 2),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, len(pictures.classes)),
).to(loader.device)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(3):
    right = 0
    for images, labels in loader:
        optimizer.zero_grad()
        scores = model(images)
        nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        right += (scores.argmax(1) == labels).sum()
    print(f"epoch {epoch}: accuracy {right / len(loader.dataset):.3f}")
