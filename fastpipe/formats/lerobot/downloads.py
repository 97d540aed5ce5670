"""Where LeRobot and Hugging Face keep the datasets that they have downloaded."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fastpipe.formats.lerobot.metadata import INFO

_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")  # LeRobot downloads the tag of its own format


def find_download(repo_id: str, revision: str | None, subfolder: str) -> Path:
    """The copy of the repository. Only a snapshot is known to be of a given `revision`."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub_home = Path(os.environ.get("HF_HOME") or f"{cache}/huggingface").expanduser()
    home = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser()
    hubs = home / "hub", Path(os.environ.get("HF_HUB_CACHE") or hub_home / "hub").expanduser()
    snapshots = [found for hub in hubs for found in _snapshots(hub, repo_id, revision)]
    for folder in snapshots if revision else [home / repo_id, *snapshots]:
        if (folder / subfolder / INFO).exists():
            return folder
    name = f"Revision {revision} of {repo_id}" if revision else repo_id
    raise FileNotFoundError(
        f"{name} is not in {home} or Hugging Face's cache. If it lies elsewhere, pass root=. "
        + how_to_download(repo_id, revision, None if revision else home / repo_id)
    )


def _snapshots(hub: Path, repo_id: str, revision: str | None) -> Iterator[Path]:
    repository = hub / f"datasets--{repo_id}".replace("/", "--")
    for ref in [revision] if revision else _REVISIONS:
        with suppress(OSError):
            yield repository / "snapshots" / (repository / "refs" / ref).read_text().strip()
    # A download by commit hash leaves no ref, so it is used only if named, or the only snapshot.
    if revision:
        yield repository / "snapshots" / revision
    elif len(snapshots := list(repository.glob("snapshots/*"))) == 1:
        yield snapshots[0]


def how_to_download(repo_id: str, revision: str | None, folder: object) -> str:
    words = ["hf", "download", str(repo_id), "--repo-type", "dataset"]
    for option, value in (("--revision", revision), ("--local-dir", folder)):
        words += [option, str(value)] if value else []
    return f"fastpipe downloads nothing; to fetch it, run: {shlex.join(words)}"
