"""Two jobs that write to one root of an object store, where the new job overtakes the old one.

The old job stalls in the middle of a save, the new job makes a whole save, and then the old job
goes on. A *change* is a call of the store's `replace` or `remove`.
"""

import contextlib
import itertools
import json

import fsspec
import pytest

from fsdp_ema import EMAError, checkpoint


def check_overtaking_at_each_change(store_class, bucket, old_step, new_step):
    """Pause the old job before each of its changes in turn, while the new job saves.

    Each time, assert that `resume` finds the new job's checkpoint. The root starts with step 1, and
    both jobs save with `keep=1`. Return how many changes the old job makes.
    """
    client, _ = fsspec.url_to_fs(bucket, use_listings_cache=False)
    first = checkpoint.save({"job": "first"}, f"{bucket}/first", step=1)
    files = client.cat(client.find(str(first)))

    def pausing(change):
        """Wrap a method of the store, so that the new job saves before change `pause_at`."""

        def paused(*args):
            if next(changes) == pause_at:
                patch.undo()
                checkpoint.save({"job": "new"}, root, step=new_step, keep=1)
            return change(*args)

        return paused

    for pause_at in itertools.count():
        root = f"{bucket}/{pause_at}"
        changes = itertools.count()
        # Start each round from a copy of the first checkpoint.
        copies = {f"{root}/step-1/{path.rpartition('/')[2]}": data for path, data in files.items()}
        client.pipe(copies)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(EMAError):
            for name in ("replace", "remove"):  # all that touches a name which jobs share
                patch.setattr(store_class, name, pausing(getattr(store_class, name)))
            checkpoint.save({"job": "old"}, root, step=old_step, keep=1)
        if next(changes) <= pause_at:  # the old job ended with no pause, so all were tried
            break
        state = {"job": ""}
        assert checkpoint.resume(state, root) == new_step, pause_at
        assert state == {"job": "new"}
        # The copy of DCP's metadata that `dcp.load` opens must be the one in the manifest.
        index = json.loads(client.cat(f"{root}/step-{new_step}/fsdp_ema.json"))["index"]
        found = [client.cat(f"{root}/step-{new_step}/{name}") for name in (index, ".metadata")]
        assert found[0] == found[1], pause_at
    return pause_at


def check_late_requests_fail(store, file, first, second):
    """Write `file` twice. A create, an overwrite or a delete that missed the second must fail."""
    store.replace(file, None, first)
    outdated = store.version(file)
    store.replace(file, outdated, second)
    for version, data in [(None, b"late"), (outdated, b"late"), (outdated, None)]:
        with pytest.raises(OSError):
            store.replace(file, version, data)
