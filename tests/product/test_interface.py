"""The public names and signatures. Programs rely on each line of interface.txt: only add to it."""

import argparse
import inspect
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import fastpipe
from fastpipe.cli.main import COMMANDS

RECORD = Path(__file__).with_name("interface.txt")
PROTOCOLS = (
    "__init__",
    "__call__",
    "__getitem__",
    "__getitems__",
    "__iter__",
    "__len__",
    "__enter__",
)
# How the stages talk to each other, which users have no need of.
INTERNAL = (
    *("open_pass", "build_batch", "fields_by_place", "has_windows"),
    *("check_stored", "every_row", "in_episodes", "take", "with_cache_dir"),
)


def parameters_of(name, function):
    """A line for each, so that adding a keyword changes no other line."""
    yield name
    parameters = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    for position, parameter in enumerate(parameters):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        text = re.sub("<function .*>", "...", str(parameter.replace(annotation=parameter.empty)))
        yield f"{name} {place}: {text}"


def members_of(name, kind):
    yield name
    for member in dir(kind):
        owner = next(base for base in kind.__mro__ if member in vars(base))
        is_public = member in PROTOCOLS or not (member.startswith("_") or member in INTERNAL)
        if is_public and owner.__module__.startswith("fastpipe"):
            value = getattr(kind, member)
            if inspect.isroutine(value) and callable(value):  # a cached_property is not
                yield from parameters_of(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}"


def describe_interface():
    for module in (fastpipe, fastpipe.reference):
        for name in [*module.__all__, *["DataLoader"] * (module is fastpipe)]:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if getattr(value, "__name__", name) != name:  # a second name
                yield f"{full_name} is {value.__name__}"
            elif inspect.isclass(value):
                yield from members_of(full_name, value)
            else:
                yield from parameters_of(full_name, value) if callable(value) else [full_name]
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"fastpipe.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            yield from (
                f"$ fastpipe {command} {flag}" for flag in action.option_strings or [action.dest]
            )


def test_the_interface_is_as_recorded():
    recorded, present = set(RECORD.read_text().splitlines()), set(describe_interface())
    assert not recorded - present, "this would break programs"
    assert not present - recorded, "add these lines to interface.txt"


def test_a_star_import_leaves_torchs_dataloader_alone():
    names = {}
    exec("from torch.utils.data import DataLoader\nfrom fastpipe import *", names)
    assert names["DataLoader"] is not fastpipe.DataLoader
    assert names["ChunkLoader"] is names["ZarrChunkLoader"]


def test_a_class_name_stands_once():
    sources = (
        file.read_text(encoding="utf-8") for file in Path(fastpipe.__file__).parent.rglob("*.py")
    )
    names = Counter(name for text in sources for name in re.findall(r"^class _?(\w+)", text, re.M))
    assert len(names) > 100 and not [name for name, count in names.items() if count > 1]
