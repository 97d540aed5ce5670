"""Where LeRobot and Hugging Face keep the datasets that they have downloaded."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fastpipe.formats.lerobot.metadata import INFO

_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")  # LeRobot downloads the tag of its own format


def find_download(repo_id: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub_home = Path(os.environ.get("HF_HOME") or f"{cache}/huggingface").expanduser()
    home = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser()
    hubs = home / "hub", Path(os.environ.get("HF_HUB_CACHE") or hub_home / "hub").expanduser()
    for folder in (home / repo_id, *(found for hub in hubs for found in _snapshots(hub, repo_id))):
        if (folder / INFO).exists():
            return folder
    raise FileNotFoundError(
        f"{repo_id} is not in {home} or Hugging Face's cache. If it lies elsewhere, pass root=. "
        + how_to_download(repo_id, home / repo_id)
    )


def _snapshots(hub: Path, repo_id: str) -> Iterator[Path]:
    repository = hub / f"datasets--{repo_id}".replace("/", "--")
    for revision in _REVISIONS:
        with suppress(OSError):
            yield repository / "snapshots" / (repository / "refs" / revision).read_text().strip()
    # A download by commit hash leaves no ref, so it is used only if it is the only snapshot.
    if len(snapshots := list(repository.glob("snapshots/*"))) == 1:
        yield snapshots[0]


def how_to_download(repo_id: str, folder: object) -> str:
    words = "hf", "download", str(repo_id), "--repo-type", "dataset", "--local-dir", str(folder)
    return f"fastpipe downloads nothing; to fetch it, run: {shlex.join(words)}"
