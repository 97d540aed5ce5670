"""A classifier on a folder of image files, read where they lie. Needs the `images` extra.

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

# These lines replace ImageFolder, its per-sample augmentation and its DataLoader.
pictures = fastpipe.ImageFiles(folder, resize=48, fit="cover")
loader = fastpipe.ChunkLoader(pictures, batch_size=32, shuffle=True)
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
