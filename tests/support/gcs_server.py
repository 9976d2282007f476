"""A simulation of Google Cloud Storage on loopback: the part of its JSON API that gcsfs uses here.

It follows Google's documentation, and has not been compared with the service.
"""

import itertools
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec

ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/(o|storageLayout))?(?:/(.+))?")
# Even with token="anon", gcsfs would ask a metadata server what kind of machine it runs on.
STAY_ON_LOOPBACK = {
    "GCSFS_NO_TELEMETRY": "true",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_numbers = itertools.count(1)


class Object(NamedTuple):
    """A stored object. Its generation is a number that is new after each write."""

    data: bytes
    generation: int


class Reply(NamedTuple):
    """An HTTP response. A dict as the body is sent as JSON."""

    status: int
    body: bytes | dict = b""
    headers: dict | None = None


def failure(status):
    return Reply(status, {"error": {"code": status, "message": f"simulated {status}"}})


@dataclass
class Bucket:
    """The contents of one bucket, and the answers to requests about them."""

    is_zonal: bool = False
    # The error status for a request of the bucket's "settings" or its "storageLayout".
    failures: dict[str, int] = field(default_factory=dict)
    objects: dict[str, Object] = field(default_factory=dict)
    # The options and the bytes so far of each resumable upload, by its id.
    uploads: dict[str, tuple[dict, bytearray]] = field(default_factory=dict)

    def describe(self, resource):
        """Answer a request for the bucket's "settings" or its "storageLayout"."""
        if resource in self.failures:
            return failure(self.failures[resource])
        if resource == "settings":
            return Reply(200, {"storageClass": "RAPID" if self.is_zonal else "STANDARD"})
        return Reply(200, {"locationType": "zone" if self.is_zonal else "region"})

    def entry(self, key):
        data, generation = self.objects[key]
        return {"name": key, "size": str(len(data)), "generation": str(generation)}

    def listing(self, query):
        """List the objects under a prefix. With a delimiter, deeper ones appear as folders."""
        prefix = query.get("prefix", "")
        items = []
        folders = set()
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self.entry(key))
        return Reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def get(self, key, query, byte_range):
        """Answer with an object's metadata, its bytes, or a range of its bytes."""
        if key not in self.objects:
            return failure(404)
        if query.get("alt") != "media":
            return Reply(200, self.entry(key))
        data = self.objects[key].data
        if not byte_range:
            return Reply(200, data)
        first, last = byte_range.removeprefix("bytes=").split("-")
        end = int(last) + 1 if last else None
        return Reply(206, data[int(first) : end])

    def meets_condition(self, key, query):
        """Return whether the request's `ifGenerationMatch` holds. 0 stands for no object."""
        generation = self.objects[key].generation if key in self.objects else 0
        return int(query.get("ifGenerationMatch", generation)) == generation

    def put(self, key, query, data):
        if not self.meets_condition(key, query):
            return failure(412)
        self.objects[key] = Object(data, next(_numbers))
        return Reply(200, self.entry(key))

    def delete(self, key, query):
        if key not in self.objects:
            return failure(404)
        if not self.meets_condition(key, query):
            return failure(412)
        del self.objects[key]
        return Reply(204)


class Handler(BaseHTTPRequestHandler):
    """Parses each HTTP request, and passes it to its bucket."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.route(body)
        if isinstance(content, dict):
            content = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = respond

    def route(self, body):
        """Return the reply to the present request."""
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        name, resource, key = ROUTE.fullmatch(url.path).groups()
        bucket = self.server.buckets.get(name)
        if bucket is None:
            return failure(404)
        if resource != "o":
            return bucket.describe(resource or "settings")
        if "upload_id" in query:
            return self.continue_upload(bucket, query["upload_id"], body)
        if self.command == "POST":
            return self.upload(bucket, query, body)
        if self.command == "DELETE":
            return bucket.delete(unquote(key), query)
        if key:
            return bucket.get(unquote(key), query, self.headers.get("Range"))
        return bucket.listing(query)

    def upload(self, bucket, query, body):
        """Store an object that comes in one request, or else begin a resumable upload."""
        if query["uploadType"] == "media":
            return bucket.put(query["name"], query, body)
        if query["uploadType"] == "multipart":
            boundary = b"\n--" + self.headers.get_boundary().encode()
            parts = (b"\n" + body).split(boundary)[1:3]
            metadata, data = (part.partition(b"\n\n")[2] for part in parts)
            return bucket.put(json.loads(metadata)["name"], query, data)
        upload_id = str(next(_numbers))
        bucket.uploads[upload_id] = query | json.loads(body), bytearray()
        session = f"{self.server.endpoint}{urlsplit(self.path).path}?upload_id={upload_id}"
        return Reply(200, headers={"Location": session})

    def continue_upload(self, bucket, upload_id, body):
        """Take the next part of a resumable upload, or cancel the upload."""
        if self.command == "DELETE":
            del bucket.uploads[upload_id]
            return Reply(499)
        query, received = bucket.uploads[upload_id]
        received += body
        if self.headers["Content-Range"].endswith("/*"):  # the total is stated with the last part
            return Reply(308, headers={"Range": f"bytes=0-{len(received) - 1}"})
        return bucket.put(query["name"], query, bytes(received))

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """An HTTP server on a free loopback port, with its buckets by name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.buckets = {}
        self.lock = threading.Lock()

    def add(self, bucket):
        """Serve `bucket` under a new name, and return its URL."""
        name = f"bucket-{next(_numbers)}"
        self.buckets[name] = bucket
        return f"gs://{name}"


@contextmanager
def running():
    """Run a server with no buckets on a thread, and point this process's gcsfs at it."""
    with Server() as server:
        options = {"token": "anon", "endpoint_url": server.endpoint}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with (
                patch.dict(os.environ, STAY_ON_LOOPBACK),
                patch.dict(fsspec.config.conf, gs=options, gcs=options),
            ):
                yield server
        finally:
            server.shutdown()
