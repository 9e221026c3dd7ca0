"""Who may use a Prefect server: its password, and the folders that only their owner can read."""

import os
import secrets
import stat
import tempfile
from pathlib import Path

import httpx
from filelock import FileLock
from prefect.settings import get_current_settings

from farfield._utils.caches import cache_folder
from farfield.errors import InputError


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
