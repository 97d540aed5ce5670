"""Reads each store in a folder with 256 MiB to spare, and prints what came of it as JSON."""

import json
import resource
import sys
from pathlib import Path

import imagecodecs
import psutil

from fastpipe.formats import open_sources

for loaded in (imagecodecs.jpeg2k_decode, imagecodecs.jpegxl_decode):
    assert loaded  # before the cap, since each is a library of its own
cap = psutil.Process().memory_info().vms + 256 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outcomes = {}
for store in Path(sys.argv[1]).iterdir():
    try:
        [error] = open_sources(store)[0].open_array("").verify(0)
    except Exception as raised:
        error = raised
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    outcomes[store.name] = f"{type(error).__name__}: {error} <- {type(cause).__name__}"
print(json.dumps(outcomes))
