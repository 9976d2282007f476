"""moto's S3 server on loopback, for the tests, the benchmark and the kills.

It runs in a process of its own, and logs each request to a file.
"""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import fsspec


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
        if request["PATH_INFO"].startswith("/denied"):
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, logged, threaded=True)
    pipe.send(server.port)
    server.serve_forever()


@contextmanager
def running() -> Iterator[Server]:
    """A server with no buckets. It denies access to any whose name starts with "denied"."""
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
