"""What is particular to Amazon's S3 and the stores that speak its protocol."""

from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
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
        if version is None and data is None:
            return
        if self._try_conditional_request(file, version, data):
            return
        # The store lacks this condition, so compare here. Unlike the store's own check, this one
        # cannot stop a request that is delayed after it.
        if self.version(file) != version:
            raise OSError(f"{file} was changed by another writer")
        if data is None:
            self.remove(file.parent, [file.name])
        else:
            self.write(file, data)

    def _try_conditional_request(self, file: Url, version: str | None, data: bytes | None) -> bool:
        """Put or delete the object if it has `version`. Return False if the store answers 501.

        The answer is not remembered, because a store may implement one condition and not another.
        Any other failure raises: a store that has conditions must never get a plain request.
        """
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        call, body = ("delete_object", {}) if data is None else ("put_object", {"Body": data})
        with self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            try:
                client.call_s3(call, Bucket=bucket, Key=key, **condition, **body)
            except OSError as error:
                if _http_status(error) == HTTPStatus.NOT_IMPLEMENTED:
                    return False
                raise
        return True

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


def _http_status(error: OSError) -> int | None:
    """Return the status of the response behind an error of s3fs, or None if there was none."""
    response = getattr(error.__cause__, "response", None) or {}  # the cause is botocore's error
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
