"""A Dask worker on loopback, as a child process: `SCHEDULER GPUS [MODULE ...]`.

Other accounts are kept out by TLS, with a key that lasts for one run, and by serving no HTTP.
"""

import asyncio
import contextlib
import importlib
import os
import sys

import dask.config
from distributed import Security, Worker

from farfield._utils.children import end_with_parent

CONFIG: dict[str, object] = {
    # Dask's HTTP servers ask for no key, and show logs and tasks. They start empty, and are then stopped.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # A user's values for these are meant for another cluster.
    "distributed.scheduler.dashboard.tls.cert": None,
    "distributed.scheduler.contact-address": None,
    "distributed.scheduler.idle-timeout": None,
}
"""The Dask configuration under which the scheduler and the workers start."""

_TLS_DEFAULTS = {"tls_ciphers": None, "tls_min_version": None, "tls_max_version": None}
_KEY, _CERTIFICATE = "FARFIELD_WORKER_KEY", "FARFIELD_WORKER_CERTIFICATE"


def generate_security() -> Security:
    """Generate a key and a certificate in memory, whatever the user's Dask configuration says of TLS."""
    security: Security = Security.temporary(**_TLS_DEFAULTS)
    return security


def key_environment(security: Security) -> dict[str, str]:
    """Return the variables that hand the key to a worker. Other accounts cannot read them, unlike argv."""
    worker = security.get_tls_config_for_role("worker")
    return {_KEY: worker["key"], _CERTIFICATE: worker["cert"]}


def _take_key() -> Security:
    """Take a worker's key out of its environment, so that its own children do not inherit it."""
    key, certificate = os.environ.pop(_KEY), os.environ.pop(_CERTIFICATE)
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        tls_worker_cert=certificate,
        tls_worker_key=key,
        **_TLS_DEFAULTS,
    )


async def _work(scheduler: str, gpus: int) -> None:
    dask.config.set(CONFIG)
    # One task at a time, with BLAS or torch threads within it. The steps bound their own memory.
    worker = Worker(
        scheduler,
        nthreads=1,
        memory_limit=0,
        host="127.0.0.1",
        protocol="tls",
        security=_take_key(),
        dashboard_address="127.0.0.1:0",
        resources={"GPU": gpus} if gpus else None,
    )
    async with worker:
        worker.http_server.stop()
        await worker.finished()


if __name__ == "__main__":
    end_with_parent()
    for module in sys.argv[3:]:
        with contextlib.suppress(Exception):  # the step that needs it reports the fault
            importlib.import_module(module)
    asyncio.run(_work(sys.argv[1], int(sys.argv[2])))
