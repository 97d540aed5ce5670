import subprocess

import pytest
import torch

from fastpipe.cli import selfcheck
from fastpipe.cli.checks import Skipped, compiled, cuda
from fastpipe.cli.main import main
from fastpipe.device import map_leaves, resolve_device
from fastpipe.device.streams import Streams
from fastpipe.device.transfer import StreamTransfer
from fastpipe.loaders.wrappers import prefetch

CPU = torch.device("cpu")


def test_on_a_cpu_it_says_what_ran_and_what_was_skipped(capsys):
    assert main(["selfcheck", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    outcomes = {
        name: next(line.split()[0] for line in lines if line[9:].startswith(name + "  "))
        for name, _ in selfcheck.CHECKS
    }
    assert outcomes["preloading"] == "passed" and outcomes["slow copy stream"] == "skipped"
    assert "No CUDA device was used" in lines[-1]


def test_a_spoiled_batch_fails_the_command_and_the_other_checks_still_run(capsys, monkeypatch):
    def spoiled(mark, batch, transfer):
        return map_leaves(torch.zeros_like, transfer.move(batch))

    monkeypatch.setattr(prefetch, "_copy", spoiled)
    monkeypatch.setattr(selfcheck, "CHECKS", [("broken", lambda _: 1 / 0), *selfcheck.CHECKS[:3]])
    assert main(["selfcheck", "--device", "cpu"]) == 1
    assert "1 passed, 3 failed, 0 skipped" in capsys.readouterr().out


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


@pytest.mark.parametrize(("status", "error"), [(77, Skipped), (1, AssertionError)])
def test_the_compiling_process_reports_back(monkeypatch, status, error):
    done = subprocess.CompletedProcess([], status, b"why\n", b"why\n")
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: done)
    with pytest.raises(error, match="why"):
        compiled.compiled_step(torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check", [check for _, check in selfcheck.CHECKS], ids=[name for name, _ in selfcheck.CHECKS]
)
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
