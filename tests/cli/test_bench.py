import numpy as np
import pytest

from fastpipe import to_zarr
from fastpipe.cli.main import main
from fastpipe.selfcheck.timing.measure import measure
from fastpipe.selfcheck.timing.naive import NaiveDataset, worker_counts
from tests.datasets.stores import numbered, write_store
from tests.datasets.test_image_files import picture, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    """A run may fork."""
    monkeypatch.setattr("fastpipe.cli.bench.worker_counts", lambda: [0])


@pytest.fixture
def store(tmp_path):
    arrays = {"[red]x": numbered(60), "action": numbered(60, 2)}
    return str(write_store(tmp_path / "s", arrays, 8, [25, 60]))


def test_bench_makes_its_own_store(capsys, monkeypatch):
    monkeypatch.setattr("fastpipe.cli.bench.worker_counts", lambda: worker_counts()[:2])
    assert main(["bench", "--frames", "120", "--seconds", "0.05", "--batch-size", "2"]) == 0
    output = capsys.readouterr().out
    assert "same samples" in output and "Naive DataLoader, 0 workers" in output
    assert "x as fast" in output


def test_bench_notices_a_wrong_sample(store, capsys, monkeypatch):
    read = NaiveDataset.__getitem__
    monkeypatch.setattr(NaiveDataset, "__getitem__", lambda self, n: read(self, n // 2 * 2))
    assert main(["bench", store, "--window", "action=5"]) == 1
    output = capsys.readouterr().out
    assert "disagree" in output and "[red]x" in output


def test_bench_says_when_zarr_cannot_be_the_baseline(store, capsys, monkeypatch):
    monkeypatch.delattr("zarr.open_array")
    assert main(["bench", store + "/data/action", "--seconds", "0.02"]) == 0
    assert "zarr-python cannot serve as the baseline" in capsys.readouterr().out


def test_a_baseline_that_keeps_chunks_is_timed_over_one_cold_epoch(store, monkeypatch, decoded):
    def timed(make, *rest):
        before = decoded.total()
        result = measure(make, *rest)
        runs.append((result.epochs, decoded.total() - before))
        return result

    runs = []
    monkeypatch.setattr("fastpipe.cli.bench.library_of", lambda dataset: None)
    monkeypatch.setattr("fastpipe.cli.bench.measure", timed)
    assert main(["bench", store, "--keys", "action", "--seconds", "0.3"]) == 0
    assert runs[0] == (1, 8)


def test_a_mistyped_path_is_one_line_and_creates_nothing(tmp_path, capsys):
    assert main(["bench", str(tmp_path / "absent.zarr")]) == 2
    assert "absent.zarr" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_bench_takes_a_nested_store(tmp_path):
    to_zarr({"obs": {"image": numbered(40)}, "label": numbered(40, 1)}, tmp_path / "s")
    assert main(["bench", str(tmp_path / "s"), "--seconds", "0.02"]) == 0


@pytest.mark.parametrize("kind", ["npy", "hdf5", "lerobot"])
def test_bench_takes_every_format_and_shows_first_epochs_apart(tmp_path, capsys, monkeypatch, kind):
    path = tmp_path / f"data.{kind}"
    if kind == "npy":
        np.save(path, numbered(40))
    elif kind == "hdf5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            for demo in range(3):
                file[f"data/demo_{demo}/obs/x"] = numbered(9 + demo, first=20 * demo)
    else:
        pytest.importorskip("tests.formats.lerobot_sets", exc_type=ImportError).write_dataset(path)
    assert main(["bench", str(path), "--seconds", "1e-9", "--batch-size", "64"]) == 0
    output = capsys.readouterr().out
    assert ("Naive DataLoader" in output) == (kind != "lerobot")
    assert "first epoch is" in output and "Later epochs, which" in output
    assert main(["bench", str(path), "--seconds", "1e-9", "--batch-size", "2"]) == 0
    assert "Later epochs were not reached" in capsys.readouterr().out


def test_bench_races_pillow_on_image_files(tmp_path, capsys):
    write(tmp_path, "cat/a.png", "dog/a.png")
    picture(0, (60, 90)).save(tmp_path / "dog/b.jpg")
    assert main(["bench", str(tmp_path), "--seconds", "0.02"]) == 0
    output = capsys.readouterr().out
    assert "same samples" in output and "Pillow DataLoader" in output and "(8, 8, 3)" in output
