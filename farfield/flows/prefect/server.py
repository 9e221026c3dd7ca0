"""Finding a Prefect API, or starting one on loopback for its owner alone, which ends with this process."""

import contextlib
import logging
import os
import secrets
import socket
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import httpx
from filelock import FileLock
from prefect.settings import get_current_settings, temporary_settings

from farfield._utils import children
from farfield._utils.files import cache_folder
from farfield.errors import FarfieldError, InputError

log = logging.getLogger(__name__)

_START_SECONDS = 180


Connect = Callable[[], AbstractContextManager[str]]


@contextlib.contextmanager
def prefect_api(*, verbose: bool = False, port: int | None = None) -> Iterator[Connect]:
    """Yield a function that waits for the API and points Prefect at it, so that other set-up can overlap.

    A configured API is used as it is. Our own server has a password, and with a `port` it has the UI and the
    scheduler too. The URL that the function yields holds no password.
    """
    if configured := get_current_settings().api.url:
        # Prefect prints its URL in logs and errors, but not its auth string.
        address, credentials = split_credentials(configured)
        yield lambda: _connected(address, credentials, verbose=verbose, check=True)
        return
    log.info("Starting Prefect.")
    home = server_home()
    password, kept_in = server_password(lasting=bool(port))
    listener = _listen(port or 0)
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    url = f"{origin}/api"
    # Two servers must not migrate one database at once.
    starting = FileLock(home / "farfield-start.lock").acquire().lock
    with listener, tempfile.TemporaryFile() as output, contextlib.ExitStack() as stack:
        stack.callback(starting.release, force=True)
        environment = {
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_API_AUTH_STRING": password,
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
            "PREFECT_SERVER_UI_API_URL": "/api",  # the page's own origin, also as localhost or by a tunnel
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        }
        mode = "full" if port else "ephemeral"
        server = children.spawn(
            "farfield.flows.prefect.server_process",
            str(listener.fileno()),
            mode,
            env=environment,
            output=None if verbose else output,
            pass_fds=[listener.fileno()],
        )
        listener.close()
        stack.callback(children.stop, server)

        @contextlib.contextmanager
        def connect() -> Iterator[str]:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    last = "\n".join(output.read().decode(errors="replace").strip().splitlines()[-4:])
                    raise FarfieldError(
                        f"Prefect's server did not start. Its files in {home} hold only history, and "
                        f"may be deleted.\n{last}"
                    )
                time.sleep(0.05)
            starting.release()
            if port:
                log.info("To open Prefect's UI, go to %s and log in with the text in %s", origin, kept_in)
            try:
                with _connected(url, password, verbose=verbose, check=False):
                    yield url
            finally:
                children.stop(server, grace_seconds=2)  # time to record the last task states

        yield connect


def client_environment() -> dict[str, str]:
    """Return the variables that point a child process at the API that is connected."""
    api = get_current_settings().api
    password = {"PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value()} if api.auth_string else {}
    return {"PREFECT_API_URL": str(api.url), **password}


def _listen(wanted: int) -> socket.socket:
    """Bind the server's socket here, to be handed over, so that no other process can take the port."""
    try:
        return socket.create_server(("127.0.0.1", wanted))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {wanted}: {os.strerror(error.errno or 0)}. Choose another with "
            "--port, or set PREFECT_API_URL to use a Prefect server that is running."
        ) from None


def _answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=2, trust_env=False, verify=False).is_success  # plain HTTP
    except httpx.HTTPError:
        return False


@contextlib.contextmanager
def _connected(url: str, password: str | None, *, verbose: bool, check: bool) -> Iterator[str]:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with (
        _without_proxy(url),
        temporary_settings({"api.url": url, "api.auth_string": password} if password else {"api.url": url}),
        contextlib.nullcontext() if verbose else _without_console_log(),
    ):
        if check:
            _check_access(url)
        try:
            yield url
        finally:  # what is still queued must go out while the server is there
            with ThreadPoolExecutor(1) as outside_any_event_loop:
                for worker in (APILogWorker, EventsWorker):
                    outside_any_event_loop.submit(worker.drain_all, timeout=3, at_exit=False)


def _check_access(url: str) -> None:
    """Make a request that needs credentials, which Prefect's health check does not."""
    from prefect import get_client

    where = f"The configured Prefect API at {httpx.URL(url).host}"
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except Exception as error:
        cause = error if isinstance(error, httpx.HTTPError) else error.__cause__ or error
        status = cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else None
        if status in (401, 403):
            raise InputError(
                f"{where} refused the credentials ({status}). Check PREFECT_API_KEY or "
                "PREFECT_API_AUTH_STRING, or use `--engine local`."
            ) from None
        raise InputError(
            f"{where} does not answer ({status or type(cause).__name__}). Start it, or unset PREFECT_API_URL "
            "to let farfield start its own."
        ) from None


@contextlib.contextmanager
def _without_proxy(url: str) -> Iterator[None]:
    """Exempt a server on this machine from HTTP_PROXY, which could not reach it."""
    host, before = httpx.URL(url).host, {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    exempt = before["no_proxy"] or before["NO_PROXY"]
    if host in ("127.0.0.1", "localhost", "::1") and exempt != "*":
        os.environ |= dict.fromkeys(before, f"{exempt},{host}" if exempt else host)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ |= {} if value is None else {name: value}


@contextlib.contextmanager
def _without_console_log() -> Iterator[None]:
    """Keep Prefect's log off the terminal. It still reaches the server."""
    from prefect.logging.handlers import PrefectConsoleHandler

    def foreign(record: logging.LogRecord) -> bool:
        return not record.name.startswith(("prefect", "distributed", "httpx", "websockets", "asyncio"))

    loggers = [
        logging.root,
        *(item for item in logging.root.manager.loggerDict.values() if isinstance(item, logging.Logger)),
    ]
    handlers = {
        handler
        for logger in loggers
        for handler in logger.handlers
        if logger is logging.root or isinstance(handler, PrefectConsoleHandler)
    }
    for handler in handlers:
        handler.addFilter(foreign)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(foreign)


def split_credentials(url: str) -> tuple[str, str | None]:
    """Split an API's URL into an address that may be printed, and its `user:password` if it has one."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:  # whose message may quote the password
        parsed = httpx.URL()
    if not parsed.host:
        raise InputError(
            "PREFECT_API_URL is not a URL such as http://HOST:4200/api. If it holds a password, "
            "percent-encode that, or give it in PREFECT_API_AUTH_STRING."
        )
    if not parsed.userinfo:
        return url, None
    return str(parsed.copy_with(username=None, password=None)), f"{parsed.username}:{parsed.password}"


def server_password(*, lasting: bool) -> tuple[str, str]:
    """Return the password of our own server, and the setting or file in which its owner finds it.

    The user's own setting stands. Otherwise it is generated, and kept in a file if it is to be `lasting`.
    """
    settings = get_current_settings()
    for name, chosen in (
        ("PREFECT_SERVER_API_AUTH_STRING", settings.server.api.auth_string),
        ("PREFECT_API_AUTH_STRING", settings.api.auth_string),
    ):
        if chosen:
            return chosen.get_secret_value(), name
    password = f"farfield:{secrets.token_urlsafe(24)}"
    if not lasting:
        return password, "this process"
    file = serving_folder() / "password"
    with FileLock(file.with_suffix(".lock")):
        file.touch(mode=0o600)
        if kept := file.read_text().strip():
            return kept, str(file)
        file.write_text(f"{password}\n")
    return password, str(file)


def serving_folder() -> Path:
    """Return the folder of the password and the schedules' locks. Unlike a temporary one, it lasts."""
    return _private_folder(cache_folder(f"serve-{os.getuid()}").absolute(), "FARFIELD_CACHE")


def server_home() -> Path:
    """Return PREFECT_HOME, or else a folder on local disk, since SQLite is unsafe on a network's."""
    if chosen := os.environ.get("PREFECT_HOME"):
        home = Path(chosen).expanduser()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    else:
        home = _private_folder(Path(tempfile.gettempdir(), f"farfield-prefect-{os.getuid()}"), "PREFECT_HOME")
    if not (database := home / "prefect.db").exists():
        database.touch(mode=0o600)  # SQLite gives its journals the same mode
    return home


def _private_folder(folder: Path, variable: str) -> Path:
    """Make a folder that only its owner can enter. `variable` is the setting that moves it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid():
        raise InputError(
            f"{folder} belongs to another user. Set {variable} to a folder of your own on local disk."
        )
    if stat.S_IMODE(found.st_mode) != 0o700:
        folder.chmod(0o700)
    return folder
