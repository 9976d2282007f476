"""The address of a file or a folder: a local `Path`, or a `Url`. Nothing here opens one."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# The parts of a URL that may be secret: "user:password" before an "@", and the query after a "?".
_SECRETS = re.compile(r"(?<=://)[^/@]*:[^@]*(?=@)|(?<=\?).*")


@dataclass(frozen=True, order=True)
class Url:
    """An fsspec URL, which every call that takes a path accepts. `url / "name"` joins.

    `str(url)` is the URL. `repr(url)` and f-strings hide a password in it, so that no message
    shows one. It is no `os.PathLike`, since `open` would take it for a local path.
    """

    text: str

    def __post_init__(self) -> None:
        # Drop trailing slashes. The class is frozen, so a plain assignment would raise.
        scheme, _, rest = self.text.partition("://")
        object.__setattr__(self, "text", f"{scheme}://{rest.rstrip('/')}")

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.without_secrets(self.text), spec)

    def __repr__(self) -> str:
        return f"Url('{self}')"

    def __truediv__(self, name: str) -> "Url":
        if "::" in name:  # fsspec would read what follows as the URL of another store
            raise ValueError(f"A name in {self} cannot have '::' in it, as {name!r} has.")
        return Url(f"{self.text}/{name}")

    @property
    def scheme(self) -> str:
        """The part before "://", such as "s3"."""
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        """The part after the last slash."""
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The ending of `name`, such as ".pt"."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        """The folder above. The parent of a bucket is the bucket itself."""
        is_bucket = self.text.count("/") <= 2  # its only slashes are those of "://"
        if is_bucket:
            return self
        return Url(self.text.rpartition("/")[0])

    def absolute(self) -> "Url":
        """Return this URL, since a URL does not depend on the working directory."""
        return self

    def without_secrets(self, message: str) -> str:
        """Return `message` with any password or query of this URL replaced by "***"."""
        for secret in _SECRETS.findall(self.text):
            if not secret:
                continue
            message = message.replace(secret, "***")
            # Hide the secret's longer parts too. A client may quote only the part before a slash,
            # which it takes for the name of a bucket.
            for part in re.split(r"[:/&]", secret):
                if len(part) > 5:
                    message = message.replace(part, "***")
        return message


Location = Path | Url
