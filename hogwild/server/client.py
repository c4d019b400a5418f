"""Talking to a server. Only the standard library is used, so that commands start at once, and so that
no proxy setting can send the token elsewhere."""

import http.client
import json
import os
import ssl
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from hogwild.errors import InputError
from hogwild.server.state import TOKEN, StateDir, default_state_dir

TIMEOUT_S = 60.0


class NoServer(InputError):
    """No server answered. Asking again later may work."""


class Client:
    """Reaches the server at `url`, or else the one that holds the state folder."""

    def __init__(self, state_dir: Path | None = None, url: str | None = None) -> None:
        if state_dir and url:
            raise InputError("--state-dir and --url each name a server. Give one.")
        self._state = StateDir(state_dir.expanduser() if state_dir else default_state_dir())
        self._url = url or (None if state_dir else os.environ.get("HOGWILD_URL"))
        self.patience_s = 0.0
        """For how long to try again when no server answers, as during a restart."""

    def is_running_here(self) -> bool:
        """Whether the server is one on this machine, and is up."""
        return not self._url and self._state.address() is not None

    def get(self, path: str, **query: Any) -> Any:
        given = {key: value for key, value in query.items() if value is not None}
        return self._request("GET", f"{quote(path)}?{urlencode(given, doseq=True)}".rstrip("?"), None)

    def post(self, path: str, body: Any = None) -> Any:
        return self._request("POST", quote(path), json.dumps(body or {}).encode())

    def _request(self, method: str, path: str, body: bytes | None) -> Any:
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return self._request_once(method, path, body)
            except NoServer:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.1)

    def _request_once(self, method: str, path: str, body: bytes | None) -> Any:
        url, token, certificate = self._locate()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            with closing(_connection(url, certificate)) as connection:
                connection.request(method, f"{urlsplit(url).path.rstrip('/')}/api/v1{path}", body, headers)
                response = connection.getresponse()
                content = response.read()
        except ssl.SSLCertVerificationError as error:
            raise InputError(
                f"The certificate of {url} is not trusted: {error.verify_message}. "
                "To trust it, name its file in SSL_CERT_FILE."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise NoServer(
                f"No answer from {url}: {error}. Check the URL, and that `hogwild serve` runs there."
            ) from None
        try:
            answer = json.loads(content)
            if response.status < 300:
                return answer
            problem = answer["error"]
        except (ValueError, KeyError, TypeError):
            raise NoServer(
                f"{url} answered with status {response.status}, and not as hogwild does."
            ) from None
        raise InputError(problem)

    def _locate(self) -> tuple[str, str, str | None]:
        if self._url:
            token = os.environ.get("HOGWILD_TOKEN", "").strip()
            if not token or not all("!" <= letter <= "~" for letter in token):
                raise InputError(
                    f"{self._url} needs a token. Set HOGWILD_TOKEN to what is in the file `token` of the "
                    "server's state folder."
                )
            return self._url, token, None
        address = self._state.address()
        if address is None:
            raise NoServer(
                f"No server is running on {self._state.path}. Start one with `hogwild serve`. To use "
                "another, set HOGWILD_STATE_DIR to its state folder, or set HOGWILD_URL and HOGWILD_TOKEN."
            )
        return address["url"], self._state.read_token(TOKEN), address["certificate"]


def _connection(url: str, certificate: str | None) -> http.client.HTTPConnection:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        host, port = parts.hostname, parts.port
    except ValueError:
        raise InputError(f"{url!r} is not a server's URL. Write it like http://127.0.0.1:21000.") from None
    if parts.scheme == "http":
        return http.client.HTTPConnection(host, port or 80, timeout=TIMEOUT_S)
    context = ssl.create_default_context(cafile=certificate)
    if certificate:  # The server's own, which is trusted under whatever name it was issued.
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return http.client.HTTPSConnection(host, port or 443, timeout=TIMEOUT_S, context=context)
