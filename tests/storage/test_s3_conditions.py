"""S3 stores that refuse conditional requests, simulated in front of moto's server on loopback."""

from uuid import uuid4

import fsspec
import pytest
from safetensors.torch import load

from fsdp_ema import EMA, EMAError, Url, checkpoint
from fsdp_ema._storage.s3 import S3
from fsdp_ema.posthoc import PostHocEMA
from models import Net, follow, whole
from overtaking import check_late_requests_fail
from reference import assert_same


def client():
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket_where(server):
    """Makes a bucket that follows a rule of `s3_server.REFUSED_CONDITION`."""
    server.configure()

    def make(rule):
        name = f"{rule}-{uuid4().hex[:8]}"
        client().mkdir(name)
        return f"s3://{name}"

    return make


@pytest.mark.parametrize("header", ["any-condition", "if-match"])
def test_a_store_without_conditions_saves_overwrites_and_prunes(header, bucket_where):
    root = bucket_where(f"{header}-gets-501")
    for step, value in [(1, "pruned"), (2, "overwritten"), (2, "last")]:
        checkpoint.save({"value": value}, root, step=step, keep=1)
    assert checkpoint.resume(state := {"value": ""}, root) == 2
    assert state == {"value": "last"}
    assert [name.partition("/")[2] for name in client().ls(root)] == [".catalog.json", "step-2"]
    assert len(client().glob(f"{root}/step-2/*.distcp")) == 1


def test_a_store_without_conditions_takes_snapshots_and_exports(bucket_where):
    root = bucket_where("any-condition-gets-501")
    ema = EMA(model := Net(), 0.5)
    posthoc = PostHocEMA(model, f"{root}/snapshots", snapshot_every=2)
    follow(model, range(1, 5), ema, posthoc)
    checkpoint.save({"posthoc": posthoc}, root, step=4)  # it waits for the snapshots
    assert len(client().glob(f"{root}/snapshots/step-*/fsdp_ema.json")) == 2
    ema.export(f"{root}/ema.safetensors")
    assert_same(load(client().cat(f"{root}/ema.safetensors")), whole(model) | ema.weights())


@pytest.mark.parametrize("header", ["any-condition", "if-match", "if-none-match"])
def test_an_outdated_version_changes_nothing_whichever_condition_is_lacking(header, bucket_where):
    store, file = S3(), Url(bucket_where(f"{header}-gets-501")) / "shared"
    check_late_requests_fail(store, file, first=b"first", second=b"second")
    assert client().cat(str(file)) == b"second"


@pytest.mark.parametrize("status", [403, 412, 500, 503])
def test_no_other_failure_is_taken_for_a_lack_of_conditions(status, bucket_where):
    root = bucket_where(f"any-condition-gets-{status}")
    with pytest.raises(EMAError, match="Could not save"):
        checkpoint.save({"value": 1}, root, step=1)
    assert not client().exists(f"{root}/step-1/fsdp_ema.json")
    store, file = S3(), Url(root) / "shared"
    store.write(file, b"first")
    for data in (b"second", None):
        with pytest.raises(OSError):
            store.replace(file, store.version(file), data)
    assert client().cat(str(file)) == b"first"
