"""Servers for the tests to start on loopback, and ways to ask them things."""

import contextlib
import os
import subprocess
import sys
import time

import httpx
import psutil

from farfield._utils import children
from support import free_port, wait_for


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
        return httpx.get(url, trust_env=False).is_success
    time.sleep(0.3)
    return False


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


@contextlib.contextmanager
def prefect_server(**settings):
    """Yields the environment that points a process at it."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    quick = {
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with service("prefect", "server", "start", "--host", "127.0.0.1", "--port", port, env=quick | settings):
        wait_for(lambda: answers(f"{url}/health"))
        yield {"PREFECT_API_URL": url}


def post(api, path, body):
    """A busy SQLite answers 503, which Prefect's own client retries too."""
    for _ in range(20):
        time.sleep(0.5)
        reply = httpx.post(f"{api['PREFECT_API_URL']}/{path}", json=body, trust_env=False, timeout=60)
        if reply.status_code != 503:
            break
    return reply.raise_for_status().json()


def ask(api, kind, **filters):
    return post(api, f"{kind}/filter", filters)
