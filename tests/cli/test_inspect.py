import ast
import json
import re
import sys

import numcodecs
import numpy as np
import pytest

import fastpipe
from fastpipe import native
from fastpipe.cli import inspect as command
from fastpipe.cli.main import main
from fastpipe.formats.survey import Cost
from fastpipe.native import decoding_path
from tests.datasets.test_image_files import BAD, write
from tests.formats.helpers import (
    BYTES,
    edit_json,
    sharding,
    snapshot,
    values,
    write_group,
    write_v2,
    write_v3,
)


@pytest.fixture
def inspect(capsys):
    def run(*words, status=0):
        assert main(["inspect", *map(str, words)]) == status
        printed = capsys.readouterr()
        return re.sub(" +", " ", printed.out + printed.err)

    return run


@pytest.fixture
def store(tmp_path):
    root = write_group(tmp_path / "[red]run", 3)
    write_group(root / "meta", 3, episode_ends=np.array([2, 5, 12]))
    write_group(root / "data", 3, state=values((12, 2), "f4"))
    write_v3(root / "data/cam", values((12, 32, 32)), (6, 32, 32), [sharding((2, 32, 32))])
    write_v3(root / "data/[b]grip", values((12, 4)), (12, 2), [BYTES, {"name": "numcodecs.crc32"}])
    return root


def test_the_report(inspect, store):
    before, text = snapshot(store), inspect(store)
    assert re.search(
        r"data/cam 12x32x32 uint8 2x32x32 in 6x32x32 v3 raw 12.0 KiB ~12.0 KiB .* "
        + ("tuned" if native.core is None else "native"),
        text,
    )
    assert re.search(r"data/\[b\]grip 12x4 uint8 12x2 v3 crc32 48 B ~56 B .* fallback", text)
    assert f"Decoding path: {decoding_path()}" in text
    assert "Samples: 12 in 3 episode(s) of 2 to 7 rows (median 3)" in text
    assert re.search(r"Decoding: [\d.]+ .s a sample", text)
    assert 'each chunk decoded once for all epochs. memory="13KiB" holds all' in text
    assert "[b]grip spreads each row over 2 chunks" in text
    assert "[red]run" in text and snapshot(store) == before


def test_verify_lists_every_bad_chunk(inspect, store):
    assert "12 chunk(s) decode, 0 are absent and read as the fill value, 0 bad" in inspect(
        store, "--verify"
    )
    for chunk in ("state/c/0/0", "[b]grip/c/0/0", "[b]grip/c/0/1"):
        (store / "data" / chunk).write_bytes(b"junk")
    (store / "data/state/c/2/0").unlink()
    text = inspect(store, "--verify", status=1).partition("Verified")[2]
    assert "8 chunk(s) decode, 1 are absent and read as the fill value, 3 bad" in text
    assert re.findall(r"data/(\S+), chunk (\S+):", text) == [
        ("[b]grip", "c/0/0"),
        ("[b]grip", "c/0/1"),
        ("state", "c/0/0"),
    ]
    assert "2 bad" in inspect(store, "--verify", "--missing=raise", "--keys", "state", status=1)


def test_verify_counts_a_sliced_chunk_once(inspect, tmp_path):
    write_v2(tmp_path, np.ones((18, 2**20), "u1"), (9, 2**20))
    (tmp_path / "1.0").write_bytes(b"junk")
    assert "1 chunk(s) decode, 0 are absent and read as the fill value, 1 bad" in inspect(
        tmp_path, "--verify", status=1
    )


def test_an_unreadable_array_is_reported_beside_the_others(inspect, store):
    edit_json(store / "data/state/zarr.json", codecs=[BYTES, {"name": "squeeze"}])
    text = inspect(store)
    assert "data/state unreadable" in text and "'squeeze' is not known" in text
    assert "data/cam 12x32x32" in text
    assert "1 bad" in inspect(store, "--verify", status=1)


def test_episode_groups(inspect, tmp_path):
    write_group(tmp_path)
    for number in (1, 2):
        write_group(tmp_path / f"episode_{number}", x=values((number + 2, 2)))
    assert f"open them as {json.dumps(f'{tmp_path}/episode_*')}" in inspect(tmp_path)
    text = inspect(tmp_path / "episode_*")
    assert "and 1 more" in text and "x 7x2" in text and "7 in 2 episode(s)" in text


@pytest.mark.parametrize(
    ("shape", "chunks", "seconds", "advice"),
    [
        ((10**7, 10**6), (500, 10**6), 1e-4, "times an epoch. To be faster"),
        ((10**5, 14), (1, 14), 1e-6, "100,000 tiny chunks"),
        ((100, 50_000), (1, 50_000), 2e-3, "slow to decode: 500 rows a second"),
        ((10**5, 50_000), (40, 50_000), 5e-5, ""),
    ],
)
def test_advice(inspect, tmp_path, monkeypatch, shape, chunks, seconds, advice):
    write_v2(tmp_path, values((1, 1)), (1, 1), numcodecs.Zstd())
    edit_json(tmp_path / ".zarray", shape=shape, chunks=chunks)
    monkeypatch.setattr(command, "sample_cost", lambda array: Cost(1, shape[1], seconds))
    found = inspect(tmp_path).partition("Advice")[2]
    assert advice in found and found.count("\n- ") == bool(advice)


def test_mistakes(inspect, store):
    assert "does not exist" in inspect(store.parent / "nothing", status=2)
    assert "Did you mean 'state'" in inspect(store, "--keys", "stat", status=2)
    assert "must be a JSON object" in inspect(store, "--storage-options", "{", status=2)


def test_it_says_what_decoded_dir_would_take_and_gain(inspect, tmp_path, monkeypatch):
    write_v2(tmp_path / "raw", values((64, 1024)), (8, 1024))
    assert "With decoded_dir" not in inspect(tmp_path / "raw")
    write_v2(tmp_path / "packed", values((64, 1024)), (8, 1024), numcodecs.GZip())
    assert "With decoded_dir: 64.0 KiB on disk" in inspect(tmp_path / "packed")
    monkeypatch.setattr(command, "seconds_to_read_decoded", lambda size: size * 1e-9)
    for seconds, effect in [(1024e-8, "cut that about 10 times"), (1024e-9, "gain little")]:
        monkeypatch.setattr(command, "sample_cost", lambda _, s=seconds: Cost(9, 1024, s, True))
        assert effect in inspect(tmp_path / "packed")


def test_to_zarr_is_not_advised_where_it_would_change_nothing(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "sample_cost", lambda _: Cost(9, 1024, 1.0))
    store = write_v2(tmp_path / "first", values((64, 1024)), (8, 1024))
    assert "fastpipe.to_zarr" in inspect(store)
    fastpipe.to_zarr(store, tmp_path / "copy")
    assert "fastpipe.to_zarr" not in inspect(tmp_path / "copy")
    with pytest.raises(ValueError, match=r'memory="[128]KiB" or more\.$'):
        fastpipe.ChunkLoader(store, memory=100)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_names_cannot_drive_the_terminal_and_an_offered_path_can_be_pasted(inspect, tmp_path):
    root = write_group(tmp_path / 'my "best"\\run')
    for number in (1, 2):
        write_group(root / f"episode_{number}", **{"a\x1b[2J\nb": values((3, 2))})
    (root / "episode_1/a\x1b[2J\nb/0.0").write_bytes(b"junk")
    text = inspect(root, "--verify", status=1) + inspect(root / "\x1b[2J\nb", status=2)
    assert r"episode_1/a\x1b[2J\nb 3x2" in text and "\x1b" not in text and "\nb" not in text
    assert ast.literal_eval(re.search(r"open them as (.*)\.", text)[1]) == f"{root}/episode_*"


def test_verify_lists_every_bad_image_file(inspect, tmp_path):
    write(tmp_path, "cat/good.png", "dog/good.png")
    for name, (make, _) in BAD.items():
        (tmp_path / "dog" / name).write_bytes(make())
    link = tmp_path / "cat/link.png"
    link.touch() if sys.platform == "win32" else link.symlink_to("nowhere")  # a privilege there
    output = inspect(tmp_path, "--verify", status=1)
    assert "in 2 class(es)" in output and "Verified: 2 chunk(s) decode" in output
    assert all(str(tmp_path / "dog" / name) in output for name in BAD)
    assert "link.png" in output and "good.png" not in output
