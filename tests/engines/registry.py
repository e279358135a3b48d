"""registry PORT: an image registry on loopback, whose images have no Python.

Any image named slow/... takes seconds to pull. For one named flaky/..., connections are cut for the first few seconds.
"""

import gzip
import hashlib
import io
import json
import platform
import sys
import tarfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECONDS = 8
TYPES = "application/vnd.docker"
blobs = {}
first_asked = {}


def store(kind, data):
    blobs[digest(data)] = data
    return {"mediaType": f"{TYPES}.{kind}", "size": len(data), "digest": digest(data)}


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def manifest(name):
    """Each name has a layer of its own, so that no engine has it already."""
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(hashlib.sha256(name.encode()).hexdigest()))
    config = {
        "architecture": "amd64" if platform.machine() == "x86_64" else "arm64",
        "os": "linux",
        "config": {},
        "rootfs": {"type": "layers", "diff_ids": [digest(layer.getvalue())]},
    }
    return {
        "schemaVersion": 2,
        "mediaType": f"{TYPES}.distribution.manifest.v2+json",
        "config": store("container.image.v1+json", json.dumps(config).encode()),
        "layers": [store("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue(), mtime=0))],
    }


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.request.recv(1, 2) != b"\x16":  # peeks: engines try TLS first
            super().handle()
        else:
            self.request.recv(2**16)
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    def do_GET(self):
        name, _, reference = self.path.rpartition("/")
        is_flaky = name.startswith("/v2/flaky/") and name.endswith("/manifests")
        if is_flaky and time.monotonic() < first_asked.setdefault(name, time.monotonic()) + SECONDS / 2:
            return
        status, kind, body = 200, "application/json", b"{}"
        if name.startswith(("/v2/slow/", "/v2/flaky/")) and name.endswith("/manifests"):
            found = manifest(name)
            kind, body = found["mediaType"], json.dumps(found).encode()
        elif body := blobs.get(reference, body if self.path == "/v2/" else None):
            time.sleep(SECONDS * body.startswith(b"\x1f\x8b"))
        else:
            status, body = 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def server(port=0):
    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    server(int(sys.argv[1])).serve_forever()
