"""Checkpoints and exports through gcsfs, against a simulation of GCS on loopback."""

from unittest.mock import patch

import gcsfs
import pytest
from safetensors.torch import load

import gcs_server
from fsdp_ema import EMA, EMAError, Url, checkpoint
from fsdp_ema._storage.gcs import GCS
from gcs_server import Bucket
from models import Net, follow, whole
from overtaking import check_late_requests_fail, check_overtaking_at_each_change
from reference import assert_same

ACCOUNTS = {
    "may get the bucket": {},
    "may only use objects": {"settings": 403},
    "may not see the layout": {"settings": 403, "storageLayout": 403},
}


@pytest.fixture(scope="module")
def gcs():
    with gcs_server.running() as server:
        yield server


@pytest.mark.parametrize("account", ACCOUNTS)
@pytest.mark.parametrize("folder", ["", "/a run+1"])
def test_a_run_starts_in_an_empty_bucket_and_overwrites_and_prunes(gcs, account, folder):
    root = gcs.add(bucket := Bucket(failures=ACCOUNTS[account])) + folder
    assert checkpoint.resume(state := {"value": ""}, root) == 0
    for step, value in [(1, "pruned"), (2, "overwritten"), (2, "last")]:
        checkpoint.save({"value": value}, root, step=step, keep=1)
    assert checkpoint.resume(state, root) == 2
    assert state == {"value": "last"}
    names = {f"/{key}".removeprefix(folder).split("/")[1] for key in bucket.objects}
    assert names == {".catalog.json", "step-2"}


@pytest.mark.parametrize("account", ACCOUNTS)
def test_an_export_goes_into_an_empty_bucket(gcs, account):
    url = gcs.add(bucket := Bucket(failures=ACCOUNTS[account]))
    ema = EMA(model := Net(), 0.5)
    follow(model, range(1, 5), ema)
    ema.export(f"{url}/ema.safetensors")
    assert list(bucket.objects) == ["ema.safetensors"]
    assert_same(load(bucket.objects["ema.safetensors"].data), whole(model) | ema.weights())


@pytest.mark.parametrize("root", ["gs://mistyped", "gs://mistyped/run"])
def test_a_missing_bucket_is_an_error_and_no_empty_root(gcs, root):
    (ema := EMA(Net(), 0.01)).update()
    for call in (
        lambda: checkpoint.resume({"value": 0}, root),
        lambda: checkpoint.latest(root),
        lambda: checkpoint.save({"value": 0}, root, step=1),
        lambda: ema.export(f"{root}/ema.safetensors"),
    ):
        with pytest.raises(EMAError, match="bucket does not exist"):
            call()


@pytest.mark.parametrize("account", ["may get the bucket", "may only use objects"])
def test_a_zonal_bucket_is_refused(gcs, account):
    url = gcs.add(bucket := Bucket(is_zonal=True, failures=ACCOUNTS[account]))
    with pytest.raises(EMAError, match=r"zonal bucket.*Cloud Storage FUSE"):
        checkpoint.save({"value": 0}, f"{url}/run", step=1)
    assert not bucket.objects


@pytest.mark.parametrize("failures", [{"settings": 502}, {"settings": 403, "storageLayout": 502}])
def test_a_failure_of_the_server_does_not_let_a_zonal_bucket_pass(gcs, failures):
    url = gcs.add(bucket := Bucket(is_zonal=True, failures=failures))
    with (
        patch.object(gcsfs.retry, "is_retriable", return_value=False),  # or it takes half a minute
        pytest.raises(EMAError, match="Could not save"),
    ):
        checkpoint.save({"value": 0}, f"{url}/run", step=1)
    assert not bucket.objects


def test_an_outdated_generation_changes_nothing(gcs):
    store, file = GCS(), Url(gcs.add(bucket := Bucket())) / "shared"
    check_late_requests_fail(store, file, first=b"same", second=b"same")
    assert bucket.objects["shared"].data == b"same"


@pytest.mark.parametrize(
    ("old_step", "new_step", "changes"),
    [(2, 1, 9), (2, 2, 9), (1, 1, 5)],
    ids=["one prunes what the other saves", "both save a new step", "both overwrite a step"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_save_stays_whole_wherever_the_old_job_was_paused(gcs, old_step, new_step, changes):
    assert check_overtaking_at_each_change(GCS, gcs.add(Bucket()), old_step, new_step) >= changes
