"""ImageFiles: which files it finds, their labels and their pixels, and every way of loading it."""

import io
import os
import pickle
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fastpipe
from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, ImageFiles, StoreError
from fastpipe.formats.images.arrays import ImagePixels


def picture(number, size=(8, 8)):
    """Smooth, and different for each number."""
    coarse = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


def write(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(root / name, "TIFF" if name.endswith(".tif") else "PNG")
    return [str(root / name) for name in names]


def rgb(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB")))


def epoch(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


@pytest.fixture
def tiles(tmp_path):
    """Files of one size and, nearly, one time."""
    root = tmp_path / "tiles"
    return root, write(root, *(f"{label}/{n:02}.tif" for label in "abc" for n in range(10)))


def test_a_folder_of_classes_has_the_order_of_torchvision(tmp_path):
    root = tmp_path / "photos [2024]"
    # As ImageFolder lists them: by class, then by the whole path of the folder, then by name.
    names = ["Zebra/1.PNG", "cat/10.png", "cat/2.png", "cat/B.JPG", "cat/a.png", "cat/x/z.png"]
    names += ["cat/x y/a.png", "cat/x/y/a.png", "linked/1.png", "żółw/猫.png"]
    paths = write(root, *names[:8], "../elsewhere/1.png", names[9])
    if sys.platform == "win32":  # where a link needs a privilege
        (tmp_path / "elsewhere").rename(root / "linked")
    else:
        (root / "linked").symlink_to(tmp_path / "elsewhere")
    paths[8] = str(root / names[8])
    write(root, ".ipynb_checkpoints/a.png", "cat/._2.png", "cat/.old/a.png", "__MACOSX/a.png")
    write(root, "cat/Thumbs.db", "cat/notes.pdf", "labels.csv")
    dataset = ImageFiles(root)
    assert dataset.classes == ["Zebra", "cat", "linked", "żółw"]
    assert dataset.class_to_idx == {"Zebra": 0, "cat": 1, "linked": 2, "żółw": 3}
    assert (dataset.paths, dataset.targets) == (paths, [0, 1, 1, 1, 1, 1, 1, 1, 2, 3])
    images, labels = next(iter(ChunkLoader(dataset, 10)))
    assert list(images) == [Path(path).read_bytes() for path in paths]
    assert (labels.dtype, labels.tolist()) == (torch.int64, dataset.targets)
    assert pickle.loads(pickle.dumps(dataset))[9] == (images[9], 3)
    assert ChunkDataset(root)[9] == (images[9], 3)
    assert ImageFiles(root / "**/*").paths == sorted(paths)


def test_odd_folders_are_reported(tmp_path):
    write(tmp_path, "a/1.png", "c/1.png", "c/2.png")
    (tmp_path / "b").mkdir()
    with pytest.warns(FastpipeWarning, match=r"still count as classes: \['b'\]"):
        assert ImageFiles(tmp_path).targets == [0, 2, 2]
    (tmp_path / "b").rmdir()
    write(tmp_path, "cover.png")
    with pytest.warns(FastpipeWarning, match="cover.png.*left out"):
        assert len(ImageFiles(tmp_path)) == 3
    write(tmp_path, "x.png", "y.png")
    with pytest.raises(ValueError, match="not clear which are meant"):
        ImageFiles(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_link_to_a_folder_above_is_refused(tmp_path):
    write(tmp_path, "c/a.png")
    (tmp_path / "c/again").symlink_to(tmp_path)
    with pytest.raises(StoreError, match="again is a link to a folder that holds it"):
        ImageFiles(tmp_path)


@pytest.mark.parametrize(
    ("source", "arguments", "error", "message"),
    [
        ("absent", {}, FileNotFoundError, "does not exist"),
        ("*.gif", {}, FileNotFoundError, "no image file matches"),
        ("s3://bucket/images", {}, ValueError, "local files"),
        (["b.png"], {}, FileNotFoundError, "b.png is not a file"),
        ([], {}, ValueError, "empty"),
        ([("a.png", 0)], {}, TypeError, "list of paths"),
        ({"a.png"}, {}, TypeError, "list of paths"),
        (".", {"resize": 0}, ValueError, "resize"),
        (".", {"resize": (1, 2, 3)}, TypeError, "resize"),
        (".", {"fit": "cover"}, ValueError, "give resize too"),
        (".", {"labels": [0, 1]}, ValueError, "2 labels for 1 image files"),
        (".", {"labels": "labels.csv"}, TypeError, "its own library"),
        (".", {"labels": {"b.png": 0}}, ValueError, "no entry for 1 file.*a.png"),
        (["a.png"] * 2, {"labels": ["cat", float("nan")]}, TypeError, "none missing"),
        (["a.png"] * 2, {"labels": [0, None]}, TypeError, "none missing"),
        (["a.png"] * 2, {"labels": [[0], [1, 2]]}, ValueError, "one shape"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, source, arguments, error, message):
    write(tmp_path, "a.png")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        ImageFiles(source, **arguments)


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        range(3),
        np.eye(3, dtype=">f4"),
        torch.tensor([True, False, True]),
        ["x", "", "é"],
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_follow_sorted_names_or_the_list(tmp_path, monkeypatch, labels):
    paths = write(tmp_path, "A.png", "b.png", "c.png", "._b.png", "notes.txt")[:3]
    expected = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    for source, order in [(".", paths), ("*", paths), (["c.png", *paths[1::-1]], paths[::-1])]:
        monkeypatch.chdir(tmp_path)
        dataset = ImageFiles(source, labels, resize=8)
        monkeypatch.chdir(tmp_path.parent)
        images, found = next(iter(ChunkLoader(dataset, 3)))
        assert dataset.paths == order
        assert torch.equal(images, torch.stack(list(map(rgb, order))))
        assert (found.tolist() if torch.is_tensor(found) else found) == expected == dataset.targets
    assert not hasattr(dataset, "classes")
    assert torch.equal(ImageFiles(tmp_path, resize=8)[1], rgb(paths[1]))


def test_labels_are_never_paired_by_a_guess(tmp_path):
    paths = write(tmp_path, "9.png", "10.png", "Thumbs.db", "11.png")
    with pytest.raises(ValueError, match=r"11\.png comes before 9\.png by name"):
        ImageFiles(tmp_path, [9, 10, 11])
    with pytest.warns(FastpipeWarning, match="Thumbs.db"):
        assert ImageFiles(paths, [9, 10, -1, 11]).targets == [9, 10, 11]
    for key in ("{}.png".format, int, lambda number: tmp_path / f"{number}.png"):
        by_name = {key(number): number for number in (9, 10, 11, 12)}
        assert ImageFiles(tmp_path, by_name).targets == [10, 11, 9]
    twins = write(tmp_path, "a/x.png", "b/x.png")
    with pytest.raises(ValueError, match="Several files have one name"):
        ImageFiles(twins, {"x.png": 0})


def test_labels_from_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    paths = write(tmp_path, "a.png", "b.png", "c.png")
    table = pandas.DataFrame({"id": list("cab"), "y": [3, 1, 2], "path": paths[2:] + paths[:2]})
    assert ImageFiles(tmp_path, table.set_index("id").y).targets == [1, 2, 3]
    part = table.iloc[:0:-1]
    assert ImageFiles(part.path, part.y.astype("Int64")).targets == [2, 1]
    assert ImageFiles(part.path, part.id).targets == ["b", "a"]
    for source in (tmp_path, tmp_path / "*.png"):
        with pytest.raises(ValueError, match=r"index has no file names.*set_index"):
            ImageFiles(source, table.y)
    for column in (table.id.array, pandas.Index(table.id)):  # these have no index to go by
        assert ImageFiles(tmp_path, column).targets == ["c", "a", "b"]
    write(tmp_path, "n/9.png", "n/10.png")
    assert ImageFiles(tmp_path / "n", pandas.Series([1, 2], [9, 10]).to_dict()).targets == [2, 1]


def test_a_selection_has_its_own_paths_and_targets(tiles):
    dataset = ImageFiles(tiles[0])
    assert len(dataset.targets) == 30
    train, validation = dataset.split(0.4)
    assert sorted(train.paths + validation.paths) == tiles[1]
    assert set(validation.targets) == {0, 1, 2}
    assert validation.targets == [int(label) for _, label in validation]
    assert (dataset.select([29]).targets, len(dataset.targets)) == ([2], 30)


@pytest.mark.filterwarnings("error")
def test_every_mode_and_format_gives_what_pillow_gives(tmp_path):
    kinds = {"jpg": "RGB L CMYK", "png": "1 L LA P RGBA", "tif": "RGB CMYK", "gif": "P"}
    for suffix, modes in (kinds | {"bmp": "RGB", "webp": "RGBA", "ppm": "RGB"}).items():
        for mode in modes.split():
            picture(0, (9, 14)).convert(mode).save(tmp_path / f"{mode}.{suffix}")
    dataset = ImageFiles(tmp_path, resize=(9, 14))
    assert len(dataset) == 14
    for path, image in zip(dataset.paths, dataset, strict=True):
        assert torch.equal(image, rgb(path)), path


@pytest.mark.parametrize("size", [(30, 47), (40, 17), (10, 7), (16, 40), (403, 605)])
def test_fit(tmp_path, size):
    picture(1, size).save(path := tmp_path / "a.jpg", quality=95)
    image, bilinear = Image.open(path), Image.Resampling.BILINEAR
    # torchvision's Resize(16) and CenterCrop(16)
    height, width = (int(16 * side / min(size)) for side in size)
    top, left = round((height - 16) / 2), round((width - 16) / 2)
    expected = {
        "stretch": image.resize((16, 16), bilinear),
        "cover": image.resize((width, height), bilinear).crop((left, top, left + 16, top + 16)),
        "contain": ImageOps.pad(image, (16, 16), bilinear),
    }
    for fit, pixels in expected.items():
        errors = np.abs(ImageFiles(path, resize=16, fit=fit)[0].numpy() - np.array(pixels, int))
        assert errors.max() <= (4 if min(size) > 100 else 1), fit  # a large JPEG is decoded small


def encoded(format, **options):
    picture(0, (40, 40)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def huge_bitmap():
    return encoded("BMP")[:18] + struct.pack("<ii", 9000, 9000) + encoded("BMP")[26:]


def sixteen_bits():
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


BAD = {
    "cut.jpg": (lambda: encoded("JPEG")[:-100], "cut short"),
    "hole.jpg": (lambda: encoded("JPEG")[:-150] + b"\xff\xd9", "Corrupt"),
    "stray.jpg": (
        lambda: encoded("JPEG")[:-150].replace(b"\xff\xc0", b"..\xff\xc0") + b"\xff\xd9",
        "",
    ),
    "cut.png": (lambda: encoded("PNG")[:-100], "cut short"),
    "cut.tif": (lambda: encoded("TIFF")[:-100], "truncated"),
    "cut.webp": (lambda: encoded("WEBP")[:-50], ""),
    "empty.jpg": (bytes, "empty"),
    "page.jpg": (lambda: b"<html>404</html>", "no image"),
    "huge.bmp": (huge_bitmap, "9000x9000; the limit"),
    "deep.tif": (sixteen_bits, "16 bits"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(tmp_path, name):
    make, reason = BAD[name]
    write(tmp_path, "a.png")
    (tmp_path / name).write_bytes(make())
    loaders = [
        ChunkLoader(ImageFiles(tmp_path, resize=8), 2),
        fastpipe.MultiCameraPipeline(
            ChunkLoader(ImageFiles(tmp_path, [0, 1]), 2), 0, resize=8, device="cpu"
        ),
    ]
    for loader in loaders:
        with pytest.raises(StoreError, match=f"{re.escape(str(tmp_path / name))}: .*{reason}"):
            list(loader)


def test_a_file_that_has_gone_is_named(tiles, tmp_path):
    dataset = ImageFiles(tiles[0], resize=8)
    loader = ChunkLoader(dataset, 30, memory=2000, decoded_dir=tmp_path / "decoded")
    list(loader)
    os.remove(tiles[1][17])
    with pytest.raises(FileNotFoundError, match=r"b\W+07\.tif"):
        list(loader)


@pytest.mark.parametrize("resize", [None, 8])
def test_ranks_share_a_shuffle_that_resumes(tiles, resize):
    paths = tiles[1]
    dataset = ImageFiles(paths, range(30), resize=resize)

    def loader(rank):
        return ChunkLoader(dataset, 5, shuffle=True, seed=1, memory=3000, rank=rank, world_size=2)

    first, resumed = loader(0), loader(0)
    batches = [next(iter(first))]
    resumed.load_state_dict(first.state_dict())
    batches += [*resumed, *loader(1)]
    numbers = torch.cat([labels for _, labels in batches]).tolist()
    assert sorted(numbers) == list(range(30)) != numbers
    for number, image in zip(numbers, (i for images, _ in batches for i in images), strict=True):
        path = Path(paths[number])
        assert torch.equal(image, rgb(path)) if resize else image == path.read_bytes()


@pytest.fixture
def decoded(monkeypatch):
    """The rows that have been decoded."""
    rows, read_band = [], ImagePixels.read_band
    monkeypatch.setattr(ImagePixels, "read_band", lambda *a: (rows.append(a[1]), read_band(*a)))
    monkeypatch.setattr("fastpipe.formats.decoded_dir._SHARED_FILE_BYTES", 7 * 8 * 8 * 3)
    return rows


@pytest.mark.parametrize("kind", [ChunkLoader, fastpipe.DataLoader])
def test_decoded_dir_decodes_once_and_is_never_stale(tiles, tmp_path, decoded, kind):
    root, paths = tiles

    def check(decodings):
        decoded.clear()
        dataset = ImageFiles(root, range(len(paths)), resize=8)
        loader = kind(dataset, 4, shuffle=True, memory=2000, decoded_dir=tmp_path / "decoded")
        images, numbers = epoch(loader)
        assert torch.equal(images, torch.stack([rgb(paths[number]) for number in numbers]))
        assert sorted(decoded) == list(decodings)

    check(range(30))
    check([])
    assert len(list((tmp_path / "decoded").glob("*/*/*"))) == 5
    status = os.stat(paths[8])
    picture(99).save(paths[8])  # of the same size, and with its old time
    os.utime(paths[8], ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(paths[0], root / "spare"), os.replace(paths[1], paths[0])
    os.replace(root / "spare", paths[1])
    check([0, 1, 8])
    os.remove(paths.pop(3))
    check(range(29))


def test_a_full_decoded_dir_fills_the_files_that_it_has(tiles, tmp_path, decoded):
    options = {"memory": 500, "decoded_dir": tmp_path / "decoded", "cache_size": 2 * 4096 + 8}
    dataset = ImageFiles(tiles[1][:28], range(28), resize=8)
    epoch(ChunkLoader(dataset, 4, shuffle=True, seed=0, **options))
    decoded.clear()
    images, _ = epoch(ChunkLoader(dataset, 4, **options))
    assert torch.equal(images, torch.stack(list(map(rgb, tiles[1][:28]))))
    assert len(decoded) == 28 - 2 * 7


@pytest.mark.parametrize("resize", [None, 8])
def test_preloading_and_to_zarr(tiles, tmp_path, resize):
    dataset = ImageFiles(tiles[0], resize=resize)
    preloaded = fastpipe.PreloadedLoader(dataset, 30, device="cpu")
    assert (preloaded.dataset.classes, preloaded.dataset.targets) == (list("abc"), dataset.targets)
    for loader in preloaded, ChunkLoader(fastpipe.to_zarr(dataset, tmp_path / "copy.zarr"), 30):
        ((images, labels),) = loader
        images = images if resize else [rgb(io.BytesIO(data)) for data in images]
        assert all(map(torch.equal, images, map(rgb, tiles[1])))
        assert labels.tolist() == dataset.targets


def test_a_preview_does_not_make_a_folder_of_images(tmp_path):
    write(tmp_path, "preview.png")
    (tmp_path / "episode").mkdir()
    np.save(tmp_path / "episode/action.npy", np.zeros(3))
    with pytest.raises(FileNotFoundError, match="holds some, such as episode"):
        ChunkDataset(tmp_path)


def test_a_subset_with_text_labels_is_preloaded(tiles):
    dataset = ImageFiles(tiles[1], tiles[1])
    part = fastpipe.PreloadedDataset(torch.utils.data.Subset(dataset, [3, 1]), "cpu")
    assert tuple(part[1]) == (Path(tiles[1][1]).read_bytes(), tiles[1][1])
