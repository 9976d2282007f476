"""The operations that are particular to Google Cloud Storage.

Some requests go to the JSON API through gcsfs's `call`, which adds the credentials and retries.
The file methods of gcsfs are not enough, for three reasons:

- No method deletes on a condition.
- Only recent releases overwrite on a condition.
- `info` reports an empty bucket as missing if the account may not read the bucket's settings.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

from fsspec import AbstractFileSystem

from .._base.locations import Url
from ..errors import EMAError
from .interface import Listing
from .object_store import ObjectStore

_NO_BUCKET = "The bucket does not exist"


class GCS(ObjectStore):
    """Google Cloud Storage. An object's version is its generation, which every write changes."""

    advice_if_not_installed = "Install the extra fsdp-ema[gcs]."

    def children(self, folder: Url) -> Listing:
        """List `folder`, and raise if its bucket does not exist."""
        listing = super().children(folder)
        if not listing:
            self._require_bucket(folder)  # gcsfs reports a missing bucket as a missing folder
        return listing

    def _require_bucket(self, folder: Url) -> None:
        """Raise if the bucket is missing. This needs only the permission to list `folder`."""
        with self.client(folder) as (client, path):
            bucket, _, prefix = f"{path}/".partition("/")
            try:
                client.call("GET", "b/{}/o", bucket, prefix=prefix, delimiter="/", maxResults=1)
            except FileNotFoundError:
                raise OSError(_NO_BUCKET) from None

    def prepare_to_write(self, folder: Url) -> None:
        """Raise if `folder` is in a zonal bucket, where a write could not be committed."""
        if self._is_zonal(folder):
            raise EMAError(
                f"{folder} is in a zonal bucket, which shows an object before it is whole, so a "
                "write could not be committed. Mount the bucket with Cloud Storage FUSE and give "
                "the path there, or use a regional bucket."
            )

    def _is_zonal(self, folder: Url) -> bool:
        """Return whether the bucket is zonal, or False if the account may not find that out."""
        with self.client(folder) as (client, path):
            bucket, _, prefix = f"{path}/".partition("/")
            try:
                settings = _get_if_allowed(client, "b/{}", bucket)
            except FileNotFoundError:
                raise OSError(_NO_BUCKET) from None
            if settings is not None:
                return settings.get("storageClass") == "RAPID"
            # Reading the settings needs the permission storage.buckets.get, which this account
            # lacks. Reading the bucket's storage layout needs only storage.objects.list.
            layout = _get_if_allowed(client, "b/{}/storageLayout", bucket, prefix=prefix)
            return layout is not None and layout.get("locationType") == "zone"

    def version(self, file: Url) -> str | None:
        """Return the object's generation, or None if the object does not exist."""
        with suppress(FileNotFoundError), self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            resource = client.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
            return str(resource["generation"])
        return None

    def replace(self, file: Url, version: str | None, data: bytes | None) -> None:
        """Write or delete an object if it still has `version`, as `ObjectStore.replace` says."""
        if version is None:
            # To create an object, gcsfs sends the condition ifGenerationMatch=0 by itself.
            super().replace(file, version, data)
            return
        with self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            if data is None:
                client.call("DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=version)
                return
            endpoint = client.base.removesuffix("/storage/v1/")
            client.call(
                "POST",
                f"{endpoint}/upload/storage/v1/b/{quote(bucket)}/o",
                uploadType="media",
                name=key,
                ifGenerationMatch=version,
                headers={"Content-Type": "application/octet-stream"},
                data=data,
            )


def _get_if_allowed(
    client: AbstractFileSystem, route: str, bucket: str, **query: str
) -> dict[str, Any] | None:
    """Return a resource of the bucket from the JSON API, or None if access is denied (403)."""
    try:
        return client.call("GET", route, bucket, json_out=True, **query)
    except OSError as error:
        if str(error).startswith("Forbidden"):  # gcsfs has no exception class for a denial
            return None
        raise
