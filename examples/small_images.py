"""A classifier on 28x28 images, with the whole dataset preloaded onto the device.

python examples/small_images.py
"""

import numpy as np
import torch
from torch import nn

import fastpipe


class Bars(torch.utils.data.Dataset):
    """Stands for MNIST or the like: the class is the height of a bar, under noise."""

    def __len__(self) -> int:
        return 2000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = np.random.default_rng(index).random((1, 28, 28), np.float32), index % 10
        image[0, 2 * label + 4] += 1
        return torch.from_numpy(image), label


train_set, test_set = torch.utils.data.random_split(Bars(), [0.8, 0.2])
train = fastpipe.PreloadedLoader(train_set, batch_size=32, shuffle=True)  # was: DataLoader
test = fastpipe.PreloadedLoader(test_set, batch_size=256)  # was: DataLoader

model = nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 13 * 13, 10))
model.to(train.device)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum() for images, labels in test)
    print(f"epoch {epoch}: accuracy {right / len(test.dataset):.3f}")
