"""The operations that are particular to Amazon's S3 and the stores that speak its protocol."""

from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

from .._base.locations import Url
from .object_store import ObjectStore


class S3(ObjectStore):
    """Amazon's S3, and stores that speak its protocol, such as Cloudflare's R2."""

    advice_if_not_installed = "Install the extra fsdp-ema[s3]."

    def remove(self, folder: Url, names: Sequence[str]) -> None:
        """Delete several files in one batch, and then, one by one, any files that remain."""
        if len(names) > 1:
            with suppress(FileNotFoundError), self.client(folder) as (client, path):
                client.rm([f"{path}/{name}" for name in names])
            # S3 answers "200 OK" to a batch of deletes that it denies, and s3fs drops the reasons.
            # So list what is left: a single delete that is denied does raise.
            still_present = self.children(folder).keys() & set(names)
            names = sorted(still_present)
        super().remove(folder, names)

    def version(self, file: Url) -> str | None:
        """Return the object's ETag, or None if the object does not exist."""
        with suppress(FileNotFoundError), self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            return str(client.call_s3("head_object", Bucket=bucket, Key=key)["ETag"])
        return None

    def replace(self, file: Url, version: str | None, data: bytes | None) -> None:
        """Write or delete an object if it still has `version`, as `ObjectStore.replace` says."""
        if version is None and data is None:
            return  # there was no object to delete
        if self._try_conditional_request(file, version, data):
            return
        # The store lacks this condition, so compare the versions here. Unlike the store's own
        # check, this comparison cannot stop a request that is delayed afterwards.
        if self.version(file) != version:
            raise OSError(f"{file} was changed by another writer")
        if data is None:
            self.remove(file.parent, [file.name])
        else:
            self.write(file, data)

    def _try_conditional_request(self, file: Url, version: str | None, data: bytes | None) -> bool:
        """Ask the store to put or delete the object, on the condition that it has `version`.

        Return False if the store answers "501 Not Implemented". That answer is not remembered,
        because a store may implement one condition and not another. Any other failure raises: a
        store that has conditions must never get a request without a condition.
        """
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        if data is None:
            operation = "delete_object"
            body = {}
        else:
            operation = "put_object"
            body = {"Body": data}
        with self.client(file) as (client, path):
            bucket, _, key = path.partition("/")
            try:
                client.call_s3(operation, Bucket=bucket, Key=key, **condition, **body)
            except OSError as error:
                if _http_status(error) == HTTPStatus.NOT_IMPLEMENTED:
                    return False
                raise
        return True

    def abort_uploads(self, folder: Url, names: Sequence[str] | None = None) -> None:
        """Abort the unfinished multipart uploads into `folder`, or only those of `names`.

        S3 keeps the parts of an unfinished upload, unlisted, and bills for them.
        """
        # If the account may not list or abort uploads, a lifecycle rule of the bucket has to do so.
        with suppress(OSError), self.client(folder) as (client, path):
            bucket, _, prefix = f"{path}/".partition("/")
            last_seen: dict[str, str] = {}  # the next page starts after this upload
            has_more_pages = True
            while has_more_pages:  # S3 lists 1,000 uploads at a time
                page = client.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **last_seen
                )
                for upload in page.get("Uploads", ()):
                    key = upload["Key"]
                    upload_id = upload["UploadId"]
                    last_seen = {"KeyMarker": key, "UploadIdMarker": upload_id}
                    if names is None or key[len(prefix) :] in names:
                        client.abort_mpu(bucket, key, upload_id)
                has_more_pages = page.get("IsTruncated")


def _http_status(error: OSError) -> int | None:
    """Return the status of the response behind an error of s3fs, or None if there was none."""
    botocore_error = error.__cause__
    response = getattr(botocore_error, "response", None)
    if not response:
        return None
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
