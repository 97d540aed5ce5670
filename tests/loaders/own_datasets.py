"""Datasets as people write them. `open_` is zarr's or h5py's opener, or `open_arrays`."""

import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate


class ReplayWindows(Dataset):
    """Diffusion Policy's: a table of windows within episodes, padded at the ends."""

    def __init__(self, open_, path, horizon=4):
        root = open_(path)
        self.data, self.horizon = dict(root["data"].arrays()), horizon
        ends = root["meta"]["episode_ends"][:]
        self.windows = [
            (max(first, start), min(first + horizon, end), max(0, start - first))
            for start, end in zip([0, *ends[:-1]], ends, strict=True)
            for first in range(start - 1, end - horizon + 2)
        ]

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        first, end, before = self.windows[index]
        sample = {"index": index}
        for name, array in sorted(self.data.items()):
            padding = [(before, self.horizon - before - (end - first))] + [(0, 0)] * (
                array.ndim - 1
            )
            sample[name] = np.pad(array[first:end], padding, "edge")
        return sample


class Interpolated(Dataset):
    """UMI's: poses at times between the rows, and frames at a stride."""

    def __init__(self, open_, path):
        self.root = open_(path)

    def __len__(self):
        return self.root["data/pose"].shape[0] - 4

    def __getitem__(self, index):
        poses = self.root["data/pose"][index : index + 5]
        between = [np.interp([0.3, 3.7], range(5), column) for column in poses.T]
        frames = self.root["data/image"][index : index + 4 : 3]
        return {"index": index, "pose": np.stack(between) - poses[0, :, None], "image": frames}


class Goals(Dataset):
    """Each frame with the last of its episode."""

    def __init__(self, open_, path):
        root = open_(path)
        self.images, self.ends = root["data/image"], root["meta/episode_ends"][:]

    def __len__(self):
        return self.images.shape[0]

    def __getitem__(self, index):
        goal = self.ends[self.ends.searchsorted(index, "right")] - 1
        return {"index": index, "image": self.images[index], "goal": self.images[goal]}


class EpisodeFiles(Dataset):
    """ACT's: a file for each episode, opened for each sample."""

    def __init__(self, open_, folder, rows):
        self.open, self.files, self.rows = open_, sorted(folder.glob("*.hdf5")), rows

    def __len__(self):
        return len(self.files) * self.rows

    def __getitem__(self, index):
        episode, start = divmod(index, self.rows)
        with self.open(self.files[episode]) as root:
            actions = np.zeros(root["/action"].shape, np.float32)
            actions[: self.rows - start] = root["/action"][start:]
            image, is_sim = root["/observations/images/top"][start], bool(root.attrs["sim"])
        return {"index": index, "image": image, "actions": actions, "sim": is_sim}


class Patches(Dataset):
    """Cubes of an OME-Zarr image (t, c, z, y, x), with their labels."""

    def __init__(self, open_, path, side=4):
        root = open_(path)
        level = root.attrs["multiscales"][0]["datasets"][0]["path"]
        self.image, self.labels, self.side = root[level], root[f"labels/cells/{level}"], side
        self.grid = [size // side for size in self.image.shape[2:]]

    def __len__(self):
        return int(np.prod(self.grid))

    def __getitem__(self, index):
        corner = np.array(np.unravel_index(index, self.grid)) * self.side
        z, y, x = (slice(at, at + self.side) for at in corner.tolist())
        return {"index": index, "image": self.image[0, :, z, y, x], "y": self.labels[0, 0, z, y, x]}


class Documents(Dataset):
    """Tokens of many lengths, end to end."""

    def __init__(self, open_, path):
        root = open_(path)
        self.tokens, self.starts = root["tokens"], root["starts"][:]

    def __len__(self):
        return len(self.starts) - 1

    def __getitem__(self, index):
        tokens = self.tokens[int(self.starts[index]) : int(self.starts[index + 1])]
        return {"index": index, "tokens": torch.from_numpy(tokens)}


def padding_tokens(samples):
    if "tokens" not in samples[0]:
        return default_collate(samples)
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"index": torch.tensor([sample["index"] for sample in samples]), "tokens": tokens}


class Draws(Dataset):
    """Its number, and a draw from each kind of generator."""

    def __init__(self, size=24):
        self.size, self.steps = size, [{"rng": np.random.default_rng(5)}, random.Random(5)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        own = self.steps[0]["rng"].random(), self.steps[1].random()
        return index, np.array([random.random(), np.random.rand(), torch.rand(()).item(), *own])
