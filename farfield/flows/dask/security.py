"""What keeps other accounts out of the local cluster: TLS with a key for one run, and no HTTP routes."""

import os

from distributed import Security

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


def to_environment(security: Security) -> dict[str, str]:
    """Return the variables that hand the key to a worker. Other accounts cannot read them, unlike argv."""
    worker = security.get_tls_config_for_role("worker")
    return {_KEY: worker["key"], _CERTIFICATE: worker["cert"]}


def from_environment() -> Security:
    """Take a worker's key out of its environment, so that its own children do not inherit it."""
    key, certificate = os.environ.pop(_KEY), os.environ.pop(_CERTIFICATE)
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        tls_worker_cert=certificate,
        tls_worker_key=key,
        **_TLS_DEFAULTS,
    )
