"""States saved by earlier releases must resume to the very same samples."""

import copy
import json
from pathlib import Path

import pytest

from fastpipe.engine import budget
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
    monkeypatch.setattr(budget, "_READ_AHEAD_SHARE", 0.45)
    monkeypatch.setattr(budget, "_TOLERATED_REREADS", -1)
    case = CASES[name]
    for rank in case["ranks"]:
        loader = make_loader(case["kind"], sources, **rank["arguments"])
        loader.load_state_dict(case["state"])
        assert rest_of_epoch(loader) == rank["rows"]


@pytest.mark.parametrize("name", EPOCHS)
def test_a_committed_state_also_fixes_the_later_epochs(name, sources):
    case = EPOCHS[name]
    loader, second = (make_loader(case["kind"], sources, **case["arguments"]) for _ in range(2))
    loader.load_state_dict(case["state"])
    assert epochs_of(loader, 2) == case["epochs"][:2]
    second.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert epochs_of(second, 1) == case["epochs"][2:]
    loader.set_epoch(case["state"]["epoch"] + 1)
    assert epochs_of(loader, 1) == case["epochs"][1:2]


def test_a_loader_takes_the_algorithm_of_the_last_state_loaded(sources):
    old, new = EPOCHS["1: lanes, between epochs"], EPOCHS["2: lanes, between epochs"]
    assert old["epochs"] != new["epochs"]
    loader = make_loader("zarr", sources, **new["arguments"])
    assert loader.state_dict()["algorithm"] == 2
    for case in (old, new):
        loader.load_state_dict(case["state"])
        assert epochs_of(loader) == case["epochs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade fastpipe"),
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


def test_other_data_or_memory_is_named(sources):
    case = CASES["lanes"]
    arguments = case["ranks"][0]["arguments"]
    with pytest.raises(ValueError, match=r"chunks: saved.*episodes: saved"):
        make_loader("zarr", sources[::-1], **arguments).load_state_dict(case["state"], strict=False)
    larger = make_loader("zarr", sources, **{**arguments, "memory": "1GiB"})
    with pytest.raises(ValueError, match=r"memory: saved 24000.*strict=False"):
        larger.load_state_dict(case["state"])
    larger.load_state_dict(case["state"], strict=False)
    assert rest_of_epoch(larger) == case["ranks"][0]["rows"]
