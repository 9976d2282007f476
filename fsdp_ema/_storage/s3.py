"""What is particular to Amazon's S3 and the stores that speak its protocol."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._base.locations import Url
from .object_store import ObjectStore


class S3(ObjectStore):
    """Amazon's S3, and stores that speak its protocol, such as Cloudflare's R2."""

    advice_if_not_installed = "Install the extra fsdp-ema[s3]."

    def remove(self, folder: Url, names: Sequence[str]) -> None:
        if len(names) > 1:
            with suppress(FileNotFoundError), self.client(folder) as (client, path):
                client.rm([f"{path}/{name}" for name in names])
            # S3 answers "200 OK" to a batch of deletes that it denies, and s3fs drops the reasons.
            # A single delete raises.
            names = sorted(self.children(folder).keys() & set(names))
        super().remove(folder, names)

    def version(self, file: Url) -> str | None:
        with suppress(FileNotFoundError), self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            return str(client.call_s3("head_object", Bucket=bucket, Key=key)["ETag"])
        return None

    def replace(self, file: Url, version: str | None, data: bytes | None) -> None:
        if version is None:
            return super().replace(file, version, data)
        with self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            call, body = ("delete_object", {}) if data is None else ("put_object", {"Body": data})
            client.call_s3(call, Bucket=bucket, Key=key, IfMatch=version, **body)

    def abort_uploads(self, folder: Url, names: Sequence[str] | None = None) -> None:
        """S3 keeps the parts of an unfinished upload, unlisted, and bills for them."""
        # Without the permission for this, a lifecycle rule of the bucket has to do it.
        with suppress(OSError), self.client(folder) as (client, path):
            bucket, _, prefix = f"{path}/".partition("/")
            page: dict[str, Any] = {"IsTruncated": True}
            after: dict[str, str] = {}
            while page.get("IsTruncated"):  # S3 lists 1,000 at a time
                page = client.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after
                )
                for upload in page.get("Uploads", ()):
                    after = {"KeyMarker": upload["Key"], "UploadIdMarker": upload["UploadId"]}
                    if names is None or upload["Key"][len(prefix) :] in names:
                        client.abort_mpu(bucket, upload["Key"], upload["UploadId"])
