"""The examples and the manual's code, run as a reader would."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore", "error::fastpipe.FastpipeWarning")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    folder = tmp_path / "mes données 数据"
    folder.mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        torch.manual_seed(0)
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output):
    return [float(figure) for figure in re.findall(r"(?:loss|accuracy) ([\d.]+)", output)]


def test_robot_policy(run):
    losses = figures(run("robot_policy.py"))
    assert losses[-1] < losses[0]


def test_small_images(run):
    assert figures(run("small_images.py"))[-1] > 0.9


def test_image_folder(run):
    pytest.importorskip("PIL.Image")
    assert figures(run("image_folder.py"))[-1] > 0.9


def test_lightning_resume(run):
    pytest.importorskip("lightning")
    assert "step 25: epoch 0, batch 25" in run("lightning_resume.py", "--steps", "25")
    assert "step 50: epoch 1, batch 12" in run("lightning_resume.py", "--steps", "50")


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    """A `python` block runs, after those above it. A `py` block is a fragment."""
    if page.name == "README.md":  # its reader has a store and a step already
        from fastpipe.reference import make_robot_store

        make_robot_store("robot.zarr", 150, image_size=16)
    namespace = {"__name__": "__main__", "train_step": lambda *values: None}
    for block in blocks_of(page):
        if "import lightning" in block:
            pytest.importorskip("lightning")
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{file}#{anchor}"
