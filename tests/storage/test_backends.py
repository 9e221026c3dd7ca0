"""The faults of real file systems, and S3's errors from a mock on loopback."""

import errno
import os
import stat
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from farfield._utils import buckets
from farfield.errors import StoreError, TransientError
from farfield.storage import s3
from farfield.storage.local import LocalBackend
from farfield.storage.store import Store, open_backend
from farfield.storage.upkeep.verify import verify

pytestmark = pytest.mark.usefixtures("real_fsync")

TOKEN = "a-made-up-session-token"


class Bucket(BaseHTTPRequestHandler):
    """Enough of S3 to put and get. It first answers with the server's `faults`, one for each request."""

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"tag"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        body = f'<?xml version="1.0"?><Error><Code>{code}</Code><Token-0>{TOKEN}</Token-0></Error>'
        self.reply(status, body.encode())

    def answer(self):
        server, address = self.server, urlsplit(self.path)
        query = parse_qs(address.query, keep_blank_values=True)
        server.signature = self.headers["Authorization"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.faults and self.command in server.failing:
            self.refuse(*server.faults.pop())
        elif self.command in ("GET", "HEAD"):
            if address.path in server.objects:
                self.reply(200, server.objects[address.path])
            else:
                self.refuse(404, "NoSuchKey")
        elif len(body) > server.largest:
            self.refuse(400, "EntityTooLarge")
        elif "uploads" in query:
            self.reply(200, b"<Result><UploadId>1</UploadId></Result>")
        elif "partNumber" in query:
            server.parts[int(query["partNumber"][0])] = body
            self.reply(200)
        elif "uploadId" in query:
            server.objects[address.path] = b"".join(part for _, part in sorted(server.parts.items()))
            self.reply(200, b"<Result><ETag>tag</ETag></Result>")
        elif self.headers.get("If-None-Match") and address.path in server.objects:
            self.refuse(412, "PreconditionFailed")
        else:
            server.objects[address.path] = body
            self.reply(200)

    do_GET = do_HEAD = do_PUT = do_POST = answer


@pytest.fixture
def service(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.parts, server.faults = {}, {}, []
        server.failing, server.largest = ("GET", "HEAD", "PUT"), 5000
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def connect():
    return s3.S3Backend("s3://bucket/store")


def test_a_conflict_is_not_taken_for_a_stored_object(service, monkeypatch):
    monkeypatch.setattr(s3, "_CONFLICT_PAUSES", (0, 0, 0))
    service.failing, service.faults = ("PUT",), [(409, "ConditionalRequestConflict")] * 2
    assert connect().create("a", b"first")
    assert not connect().create("a", b"second")
    assert service.objects == {"/bucket/store/a": b"first"}
    service.faults = [(409, "ConditionalRequestConflict")] * 3
    with pytest.raises(TransientError, match="409"):
        connect().create("b", b"first")


def test_the_first_write_to_a_bucket_raises_its_format(service):
    store, marker = Store("s3://bucket/of-format-1"), "/bucket/of-format-1/farfield-store.json"
    service.objects[marker] = b'{"format": 1}'
    assert store.exists() and not store.has("key") and service.objects == {marker: b'{"format": 1}'}
    store.backend.create("a", b"")
    assert service.objects[marker] == b'{"format": 2}'


def test_renewed_credentials_sign_the_next_request(service, monkeypatch):
    store = Store("s3://bucket/store")
    for key in ("expired", "renewed"):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        assert not store.exists() and f"Credential={key}/" in service.signature
    assert open_backend(store.location) is open_backend(store.location)


def test_a_busy_service_is_retried_for_as_long_as_patience_lasts(service, monkeypatch):
    monkeypatch.setattr(buckets, "RETRY_TIMEOUT", timedelta(seconds=6))
    service.faults = [(503, "SlowDown")] * 7
    assert connect().create("a", b"first")
    monkeypatch.setattr(buckets, "RETRY_TIMEOUT", timedelta(seconds=0.2))
    service.faults = [(503, "SlowDown")] * 1000
    with pytest.raises(TransientError, match=r"still busy \(503 SlowDown\)"):
        connect().read("a")


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(400, "ExpiredToken", "token has expired"), (403, "InvalidAccessKeyId", "access was refused")],
)
def test_bad_credentials_are_named_and_not_retried(service, status, code, words):
    backend = connect()
    for request in (backend.read, backend.exists, backend.list, lambda path: backend.create(path, b"")):
        service.faults = [(status, code)]
        with pytest.raises(StoreError, match=words) as raised:
            request("a")
        assert TOKEN not in str(raised.value)


def test_an_unknown_error_keeps_its_code_and_hides_the_rest(service):
    service.faults = [(400, "SomethingNew")]
    with pytest.raises(TransientError, match="SomethingNew") as raised:
        connect().read("a")
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize("write", ["create", "replace"])
def test_an_object_too_large_for_one_request_goes_in_parts(service, monkeypatch, write):
    backend, data = connect(), bytes(range(256)) * 40
    with pytest.raises(StoreError, match="larger than the service accepts"):
        getattr(backend, write)("a", data)
    monkeypatch.setattr(s3, "_LARGEST_PUT", service.largest)
    monkeypatch.setattr(s3, "_PART_BYTES", 4000)
    getattr(backend, write)("a", data)
    assert not backend.create("a", data[::-1])
    assert backend.read("a") == data


def test_a_run_works_where_links_stay_in_one_folder_and_folders_cannot_be_synced(arrays, monkeypatch):
    link = os.link

    def link_within_folder(source, target):
        if Path(source).parent != Path(target).parent:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(source, target)

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "link", link_within_folder)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    arrays.run()
    assert len(arrays.results().metrics()) and not verify(arrays.store).damage
    assert not arrays.store.backend.create("farfield-store.json", b"other")
    assert not list(Path(arrays.store.location).rglob(".linking-*"))


def test_a_failing_sync_is_not_ignored(tmp_path, monkeypatch):
    Store(str(tmp_path)).initialise()

    def failing(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(TransientError, match="Input/output error"):
        LocalBackend(str(tmp_path)).create("a", b"")
