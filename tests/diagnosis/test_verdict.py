import pytest
from hypothesis import given as generated
from hypothesis import strategies as st

from fastpipe.diagnosis.advise.verdict import judge
from fastpipe.diagnosis.measure.measurements import Timing
from fastpipe.diagnosis.report.result import report_on
from tests.diagnosis.given import given, ms

CLEAR = {
    "batch of two, synthetic data gains half": (given(100, 67, 66, busy=25, alone=10), "launch"),
    "tiny model on a fast GPU": (given(2.1, 2.05, 2, busy=0.1, alone=0.1), "launch"),
    "slow dataset": (given(200, 17, 16, busy=15, alone=183), "loader"),
    "slow dataset behind workers": (given(50, 20, 19, busy=18, alone=50), "loader"),
    "slow dataset that workers hide": (given(51, 50, 49, busy=47, alone=40), "compute"),
    "large unpinned batches": (given(52, 50, 10, busy=9, alone=2), "copy"),
    "loader holds the GIL": (given(30, 10, 10, busy=2, contended=29, waiting=0.0), "loader"),
    "matrix products on a CPU": (given(50, 50, busy=46, on="cpu"), "compute"),
    "small operations on a CPU": (given(20, 19, busy=2, on="cpu"), "launch"),
    "noisy step with a clear split": (given(ms(20, 1), ms(20, 9), busy=5, on="cpu"), "launch"),
    "slow loader with one long stall": (
        given(Timing.of_blocks([(0.05, 5)] * 5 + [(0.2, 1)]), 1, 1, busy=0.1),
        "loader",
    ),
    "unsplit step behind a slow loader": (given(100, 10, 10, busy=None), "loader"),
}
UNCLEAR = {
    "ran out": given(None, 10, 10, busy=9),
    "Too few steps": given(ms(900, steps=1), 100, 100, busy=90),
    "loader and compute, are closer": given(ms(21, 3), 10, 10, busy=10),
    "compute and launch, are closer": given(20, 20, 20, busy=10.5),
    "closer than their noise": given(
        Timing.of_blocks([(0.005, 5)] * 5 + [(0.2, 1)]), 1, 1, busy=0.1
    ),
    "no kernels": given(11, 10, 10, busy=None),
    "made in advance": given(11, 10, 10, busy=9, alone=30),
    "shapes that vary": given(90, 10, 10, busy=9, contended=11, waiting=0.001),
    "outside PyTorch": given(50, 50, busy=1, on="cpu", trace={"operations": 5}),
    "other processes": given(50, 50, busy=46, on="cpu", crowded=True),
    "compiled code": given(50, 50, busy=5, on="cpu", trace={"compiled": True}),
}


@pytest.mark.parametrize("case", CLEAR)
def test_the_largest_part_is_the_verdict(case):
    measured, verdict = CLEAR[case]
    assert judge(measured).verdict == verdict


@pytest.mark.parametrize("reason", UNCLEAR)
def test_it_says_unknown_and_why(reason):
    judgement = judge(UNCLEAR[reason])
    assert judgement.verdict == "unknown"
    assert reason in judgement.reason


def test_parts_and_gains():
    parts = judge(given(100, 60, 50, busy=20, alone=40)).parts
    assert {name: part.share for name, part in parts.items()} == pytest.approx(
        {"loader": 0.4, "copy": 0.1, "launch": 0.3, "compute": 0.2}
    )
    assert [part.gain for part in parts.values()] == pytest.approx(
        [100 / 60, 100 / 90, 100 / 70, 100 / 80]
    )


def test_a_faster_step_gains_nothing_behind_saturated_workers():
    parts = judge(given(50, 20, 20, busy=10, alone=50)).parts
    assert (parts["launch"].gain, parts["compute"].gain) == (1, 1)
    assert parts["loader"].gain == pytest.approx(2.5)


def test_a_hidden_loader_caps_the_gain_of_a_faster_step():
    assert judge(given(50, 50, 50, busy=49, alone=40)).parts["compute"].gain == pytest.approx(1.25)


def test_the_mean_weighs_blocks_by_steps_and_the_noise_follows_their_spread():
    timing = Timing.of_blocks([(1.0, 10), (9.0, 30), (2.0, 10), (2.0, 10)])
    assert (timing.seconds, timing.steps) == (pytest.approx(14 / 60), 60)
    assert timing.noise == pytest.approx(3.2 * 0.08165 / 2, rel=1e-3)
    assert Timing.of_blocks([(2.0, 4)]) == Timing(0.5, 0.5, 4)


spans = st.floats(1e-4, 1e5)


@generated(spans, spans, st.none() | spans, st.none() | spans, st.none() | spans, st.booleans())
def test_any_timings_give_whole_shares_and_no_loss(real, host, device, busy, alone, on_cpu):
    on = "cpu" if on_cpu else "cuda:0"
    report = report_on(given(real, host, device, busy=busy, alone=alone, on=on))
    assert sum(part.share for part in report.parts.values()) == pytest.approx(1)
    assert all(part.seconds >= 0 and 1 <= part.gain <= 100 for part in report.parts.values())
    assert str(report).splitlines()[0].endswith(f"(verdict: {report.verdict})")
