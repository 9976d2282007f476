"""What is particular to Google Cloud Storage."""

from typing import Any

from .._base.locations import Url
from ..errors import EMAError
from .interface import Listing
from .object_store import ObjectStore


class GCS(ObjectStore):
    """Google Cloud Storage."""

    advice_if_not_installed = "Install the extra fsdp-ema[gcs]."

    def _bucket_info(self, url: Url) -> dict[str, Any]:
        with self.client(url) as (client, path):
            try:
                return client.info(path.partition("/")[0])
            except FileNotFoundError:
                raise OSError("The bucket does not exist") from None

    def children(self, folder: Url) -> Listing:
        found = super().children(folder)
        if not found:
            self._bucket_info(folder)  # gcsfs reports a missing bucket as a missing folder
        return found

    def prepare_to_write(self, folder: Url) -> None:
        if self._bucket_info(folder).get("storageClass") == "RAPID":
            raise EMAError(
                f"{folder} is in a zonal bucket, which shows an object before it is whole, so a "
                "write could not be committed. Mount the bucket with Cloud Storage FUSE and give "
                "the path there, or use a regional bucket."
            )
