import json

import pytest
import torch

from tests.processes import LOOPBACK, run_fresh


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if not torch.distributed.is_available():
        pytest.skip("needs torch.distributed")
    store = tmp_path_factory.mktemp("ranks") / "store"
    codes, outputs = run_fresh("-m", "tests.diagnosis.ranks", store, ranks=2, environment=LOOPBACK)
    assert codes == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("case", ["uneven", "runs out", "empty", "fails"])
def test_ranks_take_the_same_steps_and_train_on_together(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert first["steps"] == second["steps"]
    assert first["weights"] == second["weights"]
    assert first["restored"]
    assert second["restored"]


def test_every_rank_reports_the_slowest(ranks):
    assert ranks[0]["uneven"]["outcome"] == ranks[1]["uneven"]["outcome"] > 0


def test_one_ranks_bad_loader_is_an_error_on_all(ranks):
    assert all("no batch on some rank" in rank["empty"]["outcome"] for rank in ranks)
    assert "another rank" in ranks[0]["fails"]["outcome"]
    assert ranks[1]["fails"]["outcome"] == "disk"


def test_a_rank_may_diagnose_alone(ranks):
    assert ranks[0]["alone"] >= 2
