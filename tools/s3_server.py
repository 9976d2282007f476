"""moto's S3 server on loopback, for the tests, the benchmark and the kills.

It runs in a process of its own, and logs each request to a file.
"""

import logging
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import fsspec

# A bucket named like "if-match-gets-501-7" answers each write with that header by that status.
REFUSED_CONDITION = re.compile(r"/(if-match|if-none-match|any-condition)-gets-(\d+)")
ERROR_CODES = {
    403: "AccessDenied",
    412: "PreconditionFailed",
    500: "InternalError",
    501: "NotImplemented",
    503: "ServiceUnavailable",
}


class Server(NamedTuple):
    endpoint: str
    log: Path
    pid: int

    def environment(self) -> dict[str, str]:
        """With these, a client has no reason to contact anything else."""
        return {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def configure(self) -> None:
        """Point this process, and any that it starts, at the server."""
        os.environ.update(self.environment())
        fsspec.config.conf["s3"] = {"endpoint_url": self.endpoint}

    def requests(self) -> list[str]:
        """All so far, each as its method, path, query and byte range."""
        return self.log.read_text().splitlines()


def _refusal(request: dict) -> HTTPStatus | None:
    """Return the error status that the bucket's name prescribes for this request, if any."""
    if request["PATH_INFO"].startswith("/denied"):
        return HTTPStatus.FORBIDDEN
    rule = REFUSED_CONDITION.match(request["PATH_INFO"])
    if not rule or request["REQUEST_METHOD"] in ("GET", "HEAD"):
        return None
    has = {"if-match": "HTTP_IF_MATCH" in request, "if-none-match": "HTTP_IF_NONE_MATCH" in request}
    has["any-condition"] = any(has.values())
    return HTTPStatus(int(rule[2])) if has[rule[1]] else None


def _serve(log: Path, pipe) -> None:
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, file = DomainDispatcherApplication(create_backend_app), log.open("a", buffering=1)

    def logged(request, respond):
        names = (
            "REQUEST_METHOD",
            "PATH_INFO",
            "QUERY_STRING",
            "HTTP_RANGE",
            "HTTP_X_AMZ_COPY_SOURCE",
        )
        file.write(" ".join(request.get(name) or "-" for name in names) + "\n")
        if status := _refusal(request):
            code = ERROR_CODES[status]
            words = re.sub(r"\B(?=[A-Z])", " ", code)
            respond(f"{status.value} {status.phrase}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode()]
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, logged, threaded=True)
    pipe.send(server.port)
    server.serve_forever()


@contextmanager
def running() -> Iterator[Server]:
    """A server with no buckets. It denies access to any whose name starts with "denied".

    Other names make a bucket refuse conditional requests: see `REFUSED_CONDITION`.
    """
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "requests")
        process = context.Process(target=_serve, args=(log, theirs), daemon=True)
        process.start()
        theirs.close()
        try:
            yield Server(f"http://127.0.0.1:{ours.recv()}", log, process.pid)
        finally:
            process.kill()
            process.join()
