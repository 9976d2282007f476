"""Each hard mechanism has one `[Note: name]`, and each reference to a note leads to it."""

import re
from collections import Counter

from manual import ROOT

SOURCES = [path.read_text() for path in (ROOT / "fsdp_ema").rglob("*.py")]
# A note opens with its name on a line of its own, after an empty line.
DEFINED = Counter(name for text in SOURCES for name in re.findall(r"\n\n\[Note: (.+)\]\n", text))


def test_no_two_notes_have_one_name():
    assert set(DEFINED.values()) == {1}


def test_each_reference_names_a_note():
    named = set()
    for text in SOURCES:
        on_one_line = re.sub(r"\n\s*(# )?", " ", text)  # a reference may be wrapped
        named.update(re.findall(r"\[Note: (.+?)\]", on_one_line))
    assert named == DEFINED.keys()
