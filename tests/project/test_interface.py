"""The released interface stays, and `help()` is its reference."""

import ast
import inspect
import re
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import pytest

import fsdp_ema
from fsdp_ema import checkpoint, cli, posthoc, schedules
from manual import ROOT

# Called by `save` and `load` alone.
ITEM_METHODS = "capture", "plan_load", "plan_absence"


def public_calls():
    yield "Handle.remove", fsdp_ema.Handle.remove
    for module in (fsdp_ema, checkpoint, cli, posthoc, schedules):
        for name in set(module.__all__) - {
            "Handle",
            "Url",
            "WeightStream",
            "EMAError",
            "EMAWarning",
            "Filter",
            "Schedule",
        }:
            if callable(value := getattr(module, name)):
                yield name, value
            for inner in vars(value) if inspect.isclass(value) else ():
                is_public = not inner.startswith("_") and inner not in ITEM_METHODS
                if is_public and callable(getattr(value, inner)):
                    yield f"{name}.{inner}", getattr(value, inner)


CALLS = dict(sorted(public_calls()))


def explained_arguments(name):
    """Return the arguments that a call's docstring explains, or leaves to one named call."""
    text = inspect.getdoc(CALLS[name])
    assert "As for " not in text, name
    section = text.partition("Args:\n")[2].partition("\n\n")[0]
    explained = set(re.findall(r"^    \**(\w+): ", section, re.MULTILINE))
    if reference := re.search(r"arguments are those of `([\w.]+)`", " ".join(text.split())):
        method_of_same_class = f"{name.partition('.')[0]}.{reference[1]}"
        other = method_of_same_class if method_of_same_class in CALLS else reference[1]
        explained |= explained_arguments(other)
    return explained


def test_each_public_call_documents_its_arguments_and_result():
    for name, call in CALLS.items():
        signature, text = inspect.signature(call), inspect.getdoc(call)
        assert signature.parameters.keys() - {"self"} <= explained_arguments(name), name
        if not inspect.isclass(call) and signature.return_annotation is not None:
            assert "Returns:" in text or "Yields:" in text, name


def test_the_reference_page_lists_every_public_name():
    page = (ROOT / "docs/reference.md").read_text()
    listed = set(re.findall(r"^::: (\S+)", page, re.MULTILINE))
    package = ROOT / "fsdp_ema"
    integrations = package.glob("integrations/[a-z]*.py")
    packages = [package / name / "__init__.py" for name in ("", "checkpoint", "cli", "posthoc")]
    missing = []
    for file in (*packages, package / "schedules.py", *integrations):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        # The source is read, since torchtitan's module cannot be imported here.
        names = ast.literal_eval(re.search(r"__all__ = (\[.*?\])", file.read_text(), re.DOTALL)[1])
        if module not in listed:  # a module's entry has all of its names
            missing += [f"{module}.{name}" for name in names if f"{module}.{name}" not in listed]
    # `Schedule` is listed with the schedules, and `posthoc` by its classes.
    assert missing == ["fsdp_ema.Schedule", "fsdp_ema.__version__", "fsdp_ema.posthoc"]


def test_no_public_call_hides_its_result_behind_any():
    results = {name: inspect.signature(call).return_annotation for name, call in CALLS.items()}
    assert results["EMA.export"] == Path | fsdp_ema.Url
    assert [name for name, result in results.items() if result in (Any, Future[Any])] == []


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("EMA", "model decay device * mode dtype start_step update_every include exclude buffers"),
        ("EMA.update", "self model step decay"),
        ("EMA.export", "self path * dtype max_shard_size tracked_only"),
        ("EMA.load_weights", "self weights * step"),
        ("PostHocEMA", "model directory * snapshot_every sigma_rels"),
        ("PostHocEMA.synthesize", "self sigma_rel step"),
        ("save", "state root * step keep"),
        ("async_save", "state root * step keep"),
        ("load", "state path * missing_ema"),
        ("latest", "root"),
    ],
)
def test_released_arguments_keep_their_names_and_places(name, released):
    positional, _, keywords = released.partition(" * ")
    names = list(inspect.signature(CALLS[name]).parameters)
    assert names[: len(positional.split())] == positional.split()
    assert set(keywords.split()) <= set(names)
