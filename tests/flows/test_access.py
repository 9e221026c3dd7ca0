"""Who may use a run's local cluster and Prefect server. Each test talks only to servers that it started."""

import contextlib
import json
import os

import dask.config
import httpx
import psutil
import pytest
from distributed import Client, Security
from prefect.settings import temporary_settings

from farfield.errors import InputError
from farfield.flows.dask.local_cluster import local_cluster
from farfield.flows.prefect.server import client_environment, prefect_api, server_password, serving_folder
from farfield.steps.core.workers import Compute
from support import free_port

OTHER_CLUSTER = {
    "comm": {
        "default-scheme": "tcp",
        "require-encryption": False,
        "tls": {"ca-file": "missing.pem", "ciphers": "none such", "worker": {"key": "missing.pem"}},
    },
    "scheduler": {"dashboard": {"tls": {"cert": "missing.pem"}}, "idle-timeout": "1ms"},
}


def listening(process):
    return {item.laddr for item in process.net_connections() if item.status == psutil.CONN_LISTEN}


def test_the_local_cluster_admits_only_its_key_whatever_dask_is_configured_for(tmp_path, monkeypatch):
    (tmp_path / "dask.json").write_text(json.dumps({"distributed": OTHER_CLUSTER}))
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path))
    before, stranger = listening(psutil.Process()), Security.temporary()
    with contextlib.ExitStack() as stack:
        with dask.config.set(dask.config.merge(dask.config.config, {"distributed": OTHER_CLUSTER})):
            client, _, _ = stack.enter_context(local_cluster(Compute(workers=1), [], []))
        client.wait_for_workers(1, timeout=200)
        worker = psutil.Process(client.submit(os.getpid).result())
        assert "PRIVATE KEY" not in str([worker.cmdline(), client.submit(lambda: dict(os.environ)).result()])

        addresses = [client.scheduler.address, *client.nthreads()]
        ports = listening(psutil.Process()) - before | listening(worker)
        assert {f"tls://{host}:{port}" for host, port in ports} == set(addresses)  # and no HTTP server

        # This one trusts the cluster, so it is the cluster that must refuse.
        stranger.tls_ca_file = client.security.tls_ca_file
        for address in addresses:
            for scheme, security in (("tcp", None), ("tls", stranger)):
                with pytest.raises(OSError):
                    Client(address.replace("tls", scheme), security=security, timeout=0.5)
        assert client.submit(abs, -1).result() == 1


def test_the_server_of_a_run_has_a_password(prefect_home):
    with prefect_api() as connect, connect() as url:
        password = tuple(client_environment()["PREFECT_API_AUTH_STRING"].split(":"))
        replies = [httpx.post(f"{url}/flows/filter", auth=auth, trust_env=False) for auth in (None, password)]
    assert [reply.status_code for reply in replies] == [401, 200]
    assert server_password(lasting=False)[0] != ":".join(password)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api.auth_string": "a:client"}, ("a:client", "PREFECT_API_AUTH_STRING")),
        (
            {"api.auth_string": "a:client", "server.api.auth_string": "a:server"},
            ("a:server", "PREFECT_SERVER_API_AUTH_STRING"),
        ),
    ],
)
def test_the_users_own_password_stands(settings, expected):
    with temporary_settings(settings):
        assert server_password(lasting=True) == server_password(lasting=False) == expected


def test_a_folder_that_was_opened_to_others_is_closed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path))
    serving_folder().chmod(0o755)
    assert serving_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("start", ["http://me:sesame", "http://me:sesame/x", "me:sesame"])
def test_an_error_does_not_quote_the_password_in_a_url(start):
    settings = {"api.url": f"{start}@127.0.0.1:{free_port()}/api", "client.max_retries": 0}
    with (
        temporary_settings(settings),
        pytest.raises(InputError, match="PREFECT_API_URL") as raised,
        prefect_api() as connect,
        connect(),
    ):
        pass
    assert "sesame" not in str(raised.value)
