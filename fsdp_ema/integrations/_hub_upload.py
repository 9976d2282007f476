"""Keeping post-hoc snapshots out of the transformers trainer's uploads to the Hub.

The trainer uploads all of its output folder except the checkpoints, and has no setting to leave out
more. The snapshots are dozens of times as large as the model, and nobody has asked to publish them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from transformers.utils.hub import hf_api

from ..checkpoint._format import manifest

_TOKEN = "[0-9a-f]" * 8
# Globs for the folders that a `PostHocEMA` writes, at any depth: snapshots, frozen parameters, and
# a snapshot that is being written. They go by our names, and not by `posthoc.directory`, because
# the snapshots may be those of an earlier process.
_FOLDERS = (f"*step-[0-9]*-{_TOKEN}", f"*frozen-{_TOKEN}", "*.saving-*")
# A user's folder may have such a name too, as `step-500-20260101` has. So match only our files.
_FILES = ("*.distcp", manifest.METADATA, manifest.NAME)
_SNAPSHOT_FILES = [f"{folder}/{file}" for folder in _FOLDERS for file in _FILES]


@contextmanager
def uploading_without_snapshots() -> Iterator[None]:
    """Inside the block, make each upload of a folder by transformers skip our snapshots."""
    upload_folder = hf_api().upload_folder

    def upload_the_rest(**kwargs: Any) -> object:
        ignored = kwargs.pop("ignore_patterns", None) or []
        return upload_folder(ignore_patterns=[*ignored, *_SNAPSHOT_FILES], **kwargs)

    with patch.object(hf_api(), "upload_folder", upload_the_rest):
        yield
