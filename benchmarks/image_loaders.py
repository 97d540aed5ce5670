"""Loaders of image files, for `contender.py`. Each gives float32 (B, 3, H, W), normalised."""

import math
import random
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

BATCH, CROP, AREAS, DEGREES = 64, 224, (0.08, 1.0), 20
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MEAN, _STD = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))


def labelled_files(folder):
    return [(str(file), int(file.parent.name)) for file in sorted(Path(folder).glob("*/*"))]


def random_region(width, height):
    """(left, top, width, height), drawn by the rule of RandomResizedCrop."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(*AREAS), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return 0, 0, width, height


class PillowFolder(torch.utils.data.Dataset):
    """The calls that torchvision's ImageFolder and transforms make, without their checks."""

    def __init__(self, folder, are_tiles):
        self.files, self.are_tiles = labelled_files(folder), are_tiles

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, label = self.files[index]
        with Image.open(path) as file:
            image = file.convert("RGB")
        if self.are_tiles:
            if random.random() < 0.5:
                image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
            image = image.rotate(random.uniform(-DEGREES, DEGREES))  # nearest, as by default there
        else:
            left, top, width, height = random_region(*image.size)
            image = image.crop((left, top, left + width, top + height))
            image = image.resize((CROP, CROP), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        planes = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return planes.float().div_(255).sub_(_MEAN).div_(_STD), label


def pillow(folder, workers, are_tiles=False):
    dataset = PillowFolder(folder, are_tiles)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **options)
    return lambda: (len(images) for images, _ in loader)


def fastpipe(folder, are_tiles=False, resize=None, **options):
    from fastpipe import ChunkLoader, ImageFiles, MultiCameraPipeline

    dataset = ImageFiles(folder, resize=resize, fit="cover" if resize else "stretch")
    steps = {"resized_crop": AREAS, "crop": CROP}
    if are_tiles:
        steps = {"vflip": True, "rotate": DEGREES}
    loader = ChunkLoader(dataset, BATCH, shuffle=True, **options)
    loader = MultiCameraPipeline(loader, 0, flip=True, mean=MEAN, std=STD, device="cpu", **steps)
    return lambda: (len(images) for images, _ in loader)


def spdl(folder, threads):
    """FFmpeg decodes, crops, scales and flips. torch normalises into recycled memory."""
    from spdl import io
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)  # its own threads fill the cores
    files, rooms = labelled_files(folder), cycle(torch.empty(4, BATCH, 3, CROP, CROP))

    def decode(file):
        packets = io.demux_image(file[0])
        left, top, width, height = random_region(packets.width, packets.height)
        steps = [f"crop={width}:{height}:{left}:{top}", f"scale={CROP}:{CROP}:flags=bilinear"]
        steps += ["hflip"] * (random.random() < 0.5) + ["format=rgb24"]
        return io.decode_packets(packets, filter_desc=",".join(steps)), file[1]

    def collate(samples):
        frames, labels = map(list, zip(*samples, strict=True))
        planes = io.to_torch(io.convert_frames(frames)).permute(0, 3, 1, 2)
        images = next(rooms)[: len(planes)].copy_(planes)
        return images.sub_(255 * _MEAN).div_(255 * _STD), torch.tensor(labels)

    def epoch():
        stages = PipelineBuilder().add_source(random.sample(files, len(files)))
        stages = stages.pipe(decode, concurrency=threads).aggregate(BATCH).pipe(collate)
        pipeline = stages.add_sink(2).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from (len(images) for images, _ in pipeline)

    return epoch


def dali(folder, threads):
    """Its own file reader, and the decoder that decodes only the crop. Batches stay DALI's."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None)
    def graph():
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, device="cpu", random_area=AREAS, random_aspect_ratio=(3 / 4, 4 / 3)
        )
        scale = {"mean": [255 * value for value in MEAN], "std": [255 * value for value in STD]}
        images = fn.resize(images, size=(CROP, CROP))
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scale), labels

    pipeline, batches = graph(), len(labelled_files(folder)) // BATCH
    return lambda: (len(pipeline.run()[0]) for _ in range(batches))
