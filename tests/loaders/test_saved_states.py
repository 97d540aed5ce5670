"""States saved by earlier releases must resume to the very same samples."""

import copy
import json
from pathlib import Path

import pytest

from fastpipe.engine import recipes
from tests.loaders.saved_cases import epochs_of, make_loader, rest_of_epoch, write_sources

pytestmark = pytest.mark.filterwarnings("ignore::fastpipe.FastpipeWarning")


def cases_in(pattern):
    files = sorted(Path(__file__).with_name("fixtures").glob(pattern))
    return {case["name"]: case for file in files for case in json.loads(file.read_text())}


CASES, EPOCHS = cases_in("states-*.json"), cases_in("epochs-*.json")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("saved"))


@pytest.mark.parametrize("name", CASES)
def test_a_committed_state_resumes_after_any_tuning(name, sources, monkeypatch):
    monkeypatch.setattr(recipes, "_READ_AHEAD_SHARE", 0.45)
    monkeypatch.setattr(recipes, "_TOLERATED_REREADS", -1)
    case = CASES[name]
    for rank in case["ranks"]:
        loader = make_loader(case["kind"], sources, **rank["arguments"])
        loader.load_state_dict(case["state"])
        assert rest_of_epoch(loader) == rank["rows"]


@pytest.mark.parametrize("name", EPOCHS)
def test_a_committed_state_fixes_its_own_epoch_and_no_later_one(name, sources):
    case = EPOCHS[name]
    loader, second, fresh = (make_loader(case["kind"], sources, **case["arguments"]) for _ in "abc")
    loader.load_state_dict(case["state"])
    second.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    fresh.load_state_dict({**fresh.state_dict(), "fingerprint": loader.state_dict()["fingerprint"]})
    fresh.set_epoch(case["state"]["epoch"] + 1)
    expected = [case["epochs"][0], *epochs_of(fresh, 2)]
    assert epochs_of(loader) == epochs_of(second) == expected


@pytest.mark.parametrize("name", [name for name in EPOCHS if name.startswith("2:")])
def test_chunks_is_the_order_of_the_last_release(name, sources):
    case = EPOCHS[name]
    arguments = {**case["arguments"], "shuffle": case["arguments"].get("shuffle") and "chunks"}
    loader = make_loader(case["kind"], sources, **arguments)
    loader.load_state_dict(case["state"])
    assert epochs_of(loader) == case["epochs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade fastpipe"),
        ({"algorithm": 3}, "Upgrade fastpipe"),
        ({"format": None}, "not a fastpipe loader's state"),
        ({"legs": [[1, 10**6]]}, "past the end"),
        ({"legs": [[0, 1]]}, "damaged"),
        ({"recipe": {"kind": "lanes", "lead": "z"}}, "damaged"),
        ({"epoch": -1}, "damaged"),
        ({"fingerprint": None}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(sources, change, message):
    case = CASES["lanes"]
    loader = make_loader("zarr", sources, **case["ranks"][0]["arguments"])
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**copy.deepcopy(case["state"]), **change})
    assert loader.state_dict() == before


def test_other_data_or_batch_size_is_named(sources):
    case = CASES["lanes"]
    arguments = case["ranks"][0]["arguments"]
    with pytest.raises(ValueError, match=r"chunks: saved.*episodes: saved"):
        make_loader("zarr", sources[::-1], **arguments).load_state_dict(case["state"], strict=False)
    larger = make_loader("zarr", sources, **{**arguments, "memory": "1GiB", "batch_size": 7})
    with pytest.raises(ValueError, match=r"batch_size: saved 6.*strict=False"):
        larger.load_state_dict(case["state"])
    larger.load_state_dict(case["state"], strict=False)
    assert rest_of_epoch(larger) == case["ranks"][0]["rows"]
