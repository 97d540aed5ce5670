import json
import os
import re
import time
from concurrent import futures
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from fastpipe.batches.nested import map_leaves
from fastpipe.cli.main import main
from fastpipe.device import resolve_device
from fastpipe.device.streams import Streams
from fastpipe.device.transfer import StreamTransfer
from fastpipe.loaders.wrappers import prefetch
from fastpipe.native import decoding_path
from fastpipe.selfcheck import isolation, results, running, trials
from fastpipe.selfcheck.checks import Skipped, compiled, cuda
from fastpipe.selfcheck.trials import CHECKS, Trial
from fastpipe.selfcheck.workloads import planted
from tests.processes import FRESH

CPU = torch.device("cpu")
REPORT = Path(__file__).parent / "fixtures" / "selfcheck_v1.json"


def test_on_a_cpu_it_says_what_ran_and_what_was_skipped(capsys):
    assert main(["selfcheck", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    outcomes = {
        name: next(line.split()[0] for line in lines if line[9:].startswith(name + "  "))
        for _, name, *_ in CHECKS
    }
    assert outcomes["preloading"] == "passed" and outcomes["slow copy stream"] == "skipped"
    assert "No CUDA device was used" in lines[-1]
    assert f"Decoding: {decoding_path()}" in lines


def test_a_spoiled_batch_fails_the_command_and_the_other_checks_still_run(capsys, monkeypatch):
    def spoiled(mark, batch, transfer):
        return map_leaves(torch.zeros_like, transfer.move(batch))

    monkeypatch.setattr(prefetch, "_copy", spoiled)
    monkeypatch.setattr(running, "CHECKS", [Trial("", "broken", lambda _: 1 / 0), *CHECKS[:3]])
    assert main(["selfcheck", "--device", "cpu"]) == 1
    assert "1 passed, 3 failed, 0 skipped" in capsys.readouterr().out


def crash(device):
    os._exit(1)


def hang(device):
    time.sleep(60)


def count_saved_rows(path, device):
    saved = results.FORMAT.load(path)
    return f"{len(saved['rows'])} rows, complete: {saved['complete']}"


def fail(device):
    raise KeyError("lost")


def test_a_report_is_saved_as_it_goes_and_outlives_a_crash_and_a_hang(
    tmp_path, monkeypatch, capsys
):
    path = tmp_path / "new" / "report.json"
    planned = [
        Trial("Bad", "crash", crash),
        Trial("Bad", "hang", hang, seconds=0.2),
        Trial("Good", "saved", partial(count_saved_rows, path)),
        next(trials.report_trials(CPU, tmp_path)),
        Trial("Bad", "error", fail),
    ]
    monkeypatch.setattr(running, "CHECKS", CHECKS[:1])
    monkeypatch.setattr(running, "report_trials", lambda device, folder: planned)
    monkeypatch.setattr(
        isolation, "multiprocessing", Mock(get_context=lambda _: get_context(FRESH))
    )
    before = set(psutil.Process().children(recursive=True))
    assert main(["selfcheck", "--device", "cpu", "--report", str(path)]) == 1
    for left in set(psutil.Process().children(recursive=True)) - before:
        assert left.ppid() == os.getpid()
        assert re.search("resource_tracker|forkserver", " ".join(left.cmdline()))

    saved, printed = json.loads(path.read_text(encoding="utf-8")), capsys.readouterr().out
    outcomes = [row["outcome"] for row in saved["rows"]]
    assert outcomes == ["passed", "FAILED", "FAILED", "passed", "timed", "FAILED"]
    assert saved["complete"] and saved["rows"][3]["detail"] == "3 rows, complete: False"
    assert "in fail" in saved["rows"][-1]["data"]["traceback"]
    assert saved["machine"]["versions"]["PyTorch"] == torch.__version__
    assert "on the CPU at a small size" in printed
    assert main(["selfcheck", "--show", str(path)]) == 1
    assert capsys.readouterr().out in printed


def test_running_out_of_time_is_no_failure():
    isolated = Mock(call=Mock(side_effect=futures.TimeoutError))
    slow, compiling = Trial("", "", hang), Trial("", "", hang, compiles=True)
    for trial, left in ((slow, -1), (slow, 5), (compiling, 400)):
        assert running._attempt_in(isolated, trial, CPU, left).outcome == "skipped"
    assert [call.args[0] for call in isolated.call.call_args_list] == [5, 60]


def test_nothing_is_timed_in_a_process_that_has_been_profiled(tmp_path):
    isolated = Mock(call=Mock(return_value=trials.Observed("passed", "")))
    for trial in trials.report_trials(torch.device("cuda"), tmp_path):
        isolated.reset_mock()
        running._attempt_in(isolated, trial, torch.device("cuda"), 100)
        assert isolated.close.called == (trial.run.func is trials._diagnosis)


def test_a_report_of_an_earlier_release_is_shown(capsys):
    assert main(["selfcheck", "--show", str(REPORT)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "timed GPUPrefetcher 4,425.3 samples/s 1.56 x" in printed
    assert "2 passed, 0 failed, 1 skipped, 2 timed" in printed


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("precious notes", ["--report", "--show"], "not a report"),
        ('{"format": "fastpipe-selfcheck", "version": 2}', ["--report", "--show"], "Upgrade"),
        ('{"format": "fastpipe-selfcheck", "version": 1}', ["--show"], "damaged"),
    ],
)
def test_another_file_is_refused_and_kept(tmp_path, capsys, text, options, message):
    (path := tmp_path / "file.json").write_text(text)
    for option in options:
        assert main(["selfcheck", option, str(path)]) == 2
        assert message in capsys.readouterr().err
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("verdict", "outcome"), [("launch", "passed"), ("unknown", "skipped"), ("compute", "FAILED")]
)
def test_a_wrong_verdict_on_a_planted_bottleneck_fails(monkeypatch, verdict, outcome):
    report = Mock(verdict=verdict, parts={}, measurements=planted.PlantedLoop(None, None))
    monkeypatch.setattr(trials, "diagnose", lambda *_, **__: report)
    assert trials._diagnosis(planted.tiny_model, trials.SMALL, CPU).outcome == outcome


def test_checksums_name_the_wrong_batch():
    batches = [cuda._batch(number) for number in range(40)]
    assert "right" in cuda._compare_checksums(batches)
    batches[7] = batches[8]
    with pytest.raises(AssertionError, match=r"\[7\]"):
        cuda._compare_checksums(batches)


def test_a_machine_that_cannot_compile_skips(monkeypatch):
    def no_compiler(*arguments, **options):
        raise RuntimeError("no triton")

    monkeypatch.setattr(torch, "compile", no_compiler)
    with pytest.raises(Skipped, match="no triton"):
        compiled.run_steps(CPU)


@pytest.mark.parametrize("error", [Skipped, AssertionError])
def test_the_compiling_process_reports_back(error):
    code = f"from fastpipe.selfcheck.checks import Skipped; raise {error.__name__}('why')"
    with pytest.raises(error, match="why"):
        compiled._run_isolated(partial(exec, code), {}, 60)


def test_a_slow_compiler_skips():
    with pytest.raises(Skipped, match=r"not done in 0\.01 s"):
        compiled._run_isolated(time.sleep, 60, 0.01)


def test_only_what_needs_cuda_is_skipped_for_lack_of_it(tmp_path):
    needing = [it for it in trials.report_trials(CPU, tmp_path) if it.needs_cuda]
    assert [it.name for it in needing] == ["large batches", "compiled kernels", "+ torch.compile"]
    assert {running._attempt(it, CPU).outcome for it in needing} == {"skipped"}


@pytest.mark.gpu
@pytest.mark.parametrize("check", [it.run for it in CHECKS], ids=[it.name for it in CHECKS])
def test_on_a_gpu(check):
    patience = {"seconds": 600} if check is compiled.compiled_step else {}
    try:
        assert check(resolve_device("cuda"), **patience)
    except Skipped as reason:
        pytest.skip(str(reason))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("owner", "safeguard", "check"),
    [
        (Streams, "wait_event", cuda.slow_copies),
        (Streams, "record_stream", cuda.slow_steps),
        (StreamTransfer, "settle", cuda.reused_pinned_buffer),
    ],
)
def test_on_a_gpu_the_checks_notice_a_missing_safeguard(monkeypatch, owner, safeguard, check):
    device = resolve_device("cuda")
    check(device)  # fills the allocators' caches: a first allocation may synchronise
    monkeypatch.setattr(owner, safeguard, lambda *arguments: None)
    with pytest.raises(AssertionError, match="wrong checksums"):
        check(device)
