"""Servers for the tests to start on loopback, and ways to ask them things."""

import contextlib
import fcntl
import http.server
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time

import httpx
import psutil
from filelock import FileLock

from farfield._utils import children
from support import free_port, wait_for

PASSWORD = "me:open/sesame"
_PLAIN_HTTP = {"trust_env": False, "verify": False}  # or each request would load the root certificates


@contextlib.contextmanager
def service(*command, env=None, cwd=None):
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, command)],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        children.stop(process)


def answers(url):
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(url, **_PLAIN_HTTP).is_success
    time.sleep(0.3)
    return False


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class SharedPrefectServer:
    """A user's own Prefect server, with a password. The first of xdist's workers to need it starts it."""

    def __init__(self, folder, migrated_home):
        self._folder, self._migrated_home = folder, migrated_home
        self._url_file = folder / "prefect-url"
        self._started_here = contextlib.ExitStack()

    @contextlib.contextmanager
    def use(self):
        """Keep the server running, and yield the variables that point a process at it."""
        with self._users_lock(fcntl.LOCK_SH):
            with FileLock(self._folder / "prefect-start.lock"):
                if not self._url_file.exists():
                    self._start()
            yield {"PREFECT_API_URL": self._url_file.read_text(), "PREFECT_API_AUTH_STRING": PASSWORD}

    def stop_if_started_here(self):
        """Stop it once no test is using it. A worker that needs it later starts another."""
        with self._users_lock(fcntl.LOCK_EX):
            self._started_here.close()

    @contextlib.contextmanager
    def _users_lock(self, mode):
        with (self._folder / "prefect-users.lock").open("a") as file:
            fcntl.flock(file, mode)
            yield

    def _start(self):
        port = free_port()
        home = shutil.copytree(self._migrated_home, tempfile.mkdtemp(dir=self._folder), dirs_exist_ok=True)
        settings = {
            "PREFECT_HOME": home,
            "PREFECT_SERVER_API_AUTH_STRING": PASSWORD,
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
        }
        command = "prefect", "server", "start", "--host", "127.0.0.1", "--port", port
        self._started_here.enter_context(service(*command, env=settings))
        url = f"http://127.0.0.1:{port}/api"
        wait_for(lambda: answers(f"{url}/health"))
        self._url_file.write_text(url)
        self._started_here.callback(self._url_file.unlink)


def post(api, path, body):
    """Post to a Prefect API. A busy SQLite answers 503, which Prefect's own client retries too."""
    url, password = f"{api['PREFECT_API_URL']}/{path}", api.get("PREFECT_API_AUTH_STRING")
    auth = tuple(password.split(":")) if password else None
    deadline = time.monotonic() + 60
    while True:
        reply = httpx.post(url, json=body, auth=auth, timeout=60, **_PLAIN_HTTP)
        if reply.status_code != 503 or time.monotonic() > deadline:
            return reply.raise_for_status().json()
        time.sleep(0.5)


def ask(api, kind, **filters):
    """List what matches the filters. It pauses first, since tests poll with it."""
    time.sleep(0.4)
    return post(api, f"{kind}/filter", filters)


@contextlib.contextmanager
def refusing_server(status):
    """Yields the address of a server that is healthy and refuses all else, and the paths asked of it."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path.endswith("/health") else status)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_POST = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
