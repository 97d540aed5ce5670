from itertools import islice

import pytest
import torch

import fastpipe
from fastpipe.diagnosis import watching


class Timed:
    """Each batch takes a second to load, on a clock that only the test moves."""

    def __init__(self, monkeypatch, length):
        self.now, self.length = 0.0, length
        monkeypatch.setattr(watching, "perf_counter", lambda: self.now)

    def __iter__(self):
        for number in range(self.length):
            self.now += 1
            yield number


def test_it_reports_the_waiting_share_of_each_pass(monkeypatch, capsys):
    source = Timed(monkeypatch, 5)
    loader = fastpipe.watch(source)
    for step_seconds, share in ((3, 0.25), (1, 0.5)):
        for _ in loader:
            source.now += step_seconds
        assert (loader.waiting_share, loader.batches) == (share, 5)
        source.now += 100  # validation is no part of the pass
    first, second = capsys.readouterr().err.splitlines()
    assert "25% of 20.0 s spent waiting for data, 1.00 s a batch over 5 batches" in first
    assert "50%" in second


def test_it_reports_once_at_the_last_batch_of_an_iterator_left_open():
    lines = []
    iterator = iter(fastpipe.watch([1, 2, 3], log=lines.append))
    assert list(islice(iterator, 3)) == [1, 2, 3]
    assert len(lines) == 1
    assert list(iterator) == []
    assert len(lines) == 1


def test_it_reports_every_so_often_and_after_a_break():
    lines = []
    for number in fastpipe.watch(range(100), every=2, log=lines.append):
        if number == 4:
            break
    assert [line.split(" over ")[1][0] for line in lines] == ["2", "4", "5"]


def test_it_is_still_the_loader():
    def make():
        return fastpipe.PreloadedLoader(torch.arange(12), 4, shuffle=True, seed=0, device="cpu")

    plain, watched = make(), fastpipe.watch(make(), log=None)
    assert "no batch yet" in str(watched)
    for loader in (plain, watched):
        loader.set_epoch(3)
    assert next(iter(watched)).tolist() == next(iter(plain)).tolist()
    assert (len(watched), watched.state_dict()) == (3, plain.state_dict())


def test_a_diagnosis_is_not_reported_as_training():
    lines = []
    loader = fastpipe.watch([1, 2, 3], log=lines.append)
    list(loader)
    before = str(loader)
    fastpipe.diagnose(loader, abs, seconds=0.05)
    assert (len(lines), str(loader)) == (1, before)


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"log": "file.txt"}])
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fastpipe.watch([], **options)


def test_a_share_is_reported_only_once_a_step_has_been_timed(monkeypatch):
    class One(Timed):
        def __len__(self):
            return 1

    lines, source = [], One(monkeypatch, 1)
    loader = fastpipe.watch(source, log=lines.append)
    next(iter(loader))
    assert lines == []
    for _ in loader:
        source.now += 19
    assert [line.split()[1] for line in lines] == ["5%"]


def test_a_peek_leaves_the_pass_under_way_its_figures(monkeypatch):
    loader = fastpipe.watch(Timed(monkeypatch, 5), log=None)
    for number in loader:
        if number == 3:
            next(iter(loader))
    assert (loader.batches, loader.waited) == (5, 5)
