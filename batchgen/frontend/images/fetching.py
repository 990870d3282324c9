"""Fetches an image's URL. A data set is not trusted, so it must not reach a private service.

A host's name is resolved once, its addresses are checked, and the connection goes to one of those
very addresses. An HTTP library would resolve the name again, and could get another answer.
"""

import base64
import contextlib
import functools
import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from batchgen.protocol.images import MAX_FETCHED_BYTES, invalid_image, without_secrets

MAX_SECONDS = 20.0  # for one attempt, with its redirects
RETRY_PAUSES = (0.5, 2.0)  # seconds before the second attempt, and before the third
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_BUSY = (408, 429, 500, 502, 503, 504)
_PORTS = {"http": 80, "https": 443}
# IPv6 addresses whose last 32 bits are the IPv4 address that they lead to.
_IPV4_INSIDE = [*map(ipaddress.IPv6Network, ("::/96", "::ffff:0:0/96", "64:ff9b::/96"))]
_tls_context = functools.cache(ssl.create_default_context)


class _FetchRefused(Exception):
    """A failure that another attempt would repeat."""


def fetch(url: str, allowed_hosts: tuple[str, ...]) -> bytes:
    """Only from `allowed_hosts`, or if there are none, from any public address."""
    for pause in (0, *RETRY_PAUSES):
        time.sleep(pause)
        try:
            return _follow(url, allowed_hosts, time.monotonic() + MAX_SECONDS)
        except (_FetchRefused, ssl.SSLCertVerificationError) as error:
            raise invalid_image(without_secrets(url), str(error)) from None
        except (ValueError, http.client.InvalidURL):  # Their messages may quote a secret.
            raise invalid_image(without_secrets(url), "the URL is malformed") from None
        except http.client.HTTPException:
            fault = "the server's answer is malformed"
        except OSError as error:
            fault = error.strerror or str(error)
    raise invalid_image(without_secrets(url), f"{fault}, in {1 + len(RETRY_PAUSES)} attempts")


def _follow(url: str, allowed_hosts: tuple[str, ...], deadline: float) -> bytes:
    for _ in range(1 + _MAX_REDIRECTS):
        with _get(urlsplit(url), allowed_hosts, deadline) as response:
            location = response.getheader("Location")
            if response.status not in _REDIRECTS or not location:
                return _body(response)
            url = urljoin(url, quote(location, safe="%/:?#[]@!$&'()*+,;=", encoding="latin-1"))
    raise _FetchRefused(f"it redirects more than {_MAX_REDIRECTS} times")


def _body(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        kind = ConnectionError if response.status in _BUSY else _FetchRefused
        raise kind(f"the server answered with status {response.status}")
    too_large = _FetchRefused(f"it is over the limit of {MAX_FETCHED_BYTES:,} bytes for a URL")
    if (response.length or 0) > MAX_FETCHED_BYTES:
        raise too_large
    data = response.read(MAX_FETCHED_BYTES + 1)
    if len(data) > MAX_FETCHED_BYTES:
        raise too_large
    if response.length:  # what the server promised, and has not sent
        raise ConnectionError("the download was cut short")
    return data


@contextlib.contextmanager
def _get(
    url: SplitResult, allowed_hosts: tuple[str, ...], deadline: float
) -> Iterator[http.client.HTTPResponse]:
    if url.scheme not in _PORTS or not url.hostname:
        raise _FetchRefused("it does not lead to an http or https URL")
    port = url.port or _PORTS[url.scheme]
    headers = {
        "User-Agent": b"batchgen",
        "Host": url.netloc.rpartition("@")[2].lower().encode("idna"),
    }
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        headers["Authorization"] = b"Basic " + base64.b64encode(login.encode())
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")

    addresses = _checked_addresses(url.hostname, port, allowed_hosts)
    with (
        _connected(addresses, port, deadline) as sock,
        _cut_at(deadline, sock),
        contextlib.closing(http.client.HTTPConnection(url.hostname, port)) as connection,
    ):
        connection.sock = sock
        if url.scheme == "https":
            connection.sock = _tls_context().wrap_socket(sock, server_hostname=url.hostname)
        connection.request("GET", quote(target, safe="%/:?[]@!$&'()*+,;="), headers=headers)
        with connection.getresponse() as response:
            yield response


def _checked_addresses(host: str, port: int, allowed_hosts: tuple[str, ...]) -> list[str]:
    remedy = f"if you trust it, pass --allowed-media-domains {host}"
    if allowed_hosts and host not in allowed_hosts:
        raise _FetchRefused(f"{host} is not among the allowed hosts: {remedy}")
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if not allowed_hosts and not all(map(is_public, addresses)):
        raise _FetchRefused(f"{host} has a private address: {remedy}")
    return addresses


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _IPV4_INSIDE):
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.is_site_local or address.sixtofour:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _connected(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """The addresses share the time, so that an unreachable one leaves some for the next."""
    failure: OSError = TimeoutError("timed out")
    for index, address in enumerate(addresses):
        if (seconds := (deadline - time.monotonic()) / (len(addresses) - index)) > 0:
            try:
                return socket.create_connection((address, port), seconds)
            except OSError as error:
                failure = error
    raise failure


@contextlib.contextmanager
def _cut_at(deadline: float, sock: socket.socket) -> Iterator[None]:
    """A socket's own timeout is for each read, so a server that trickles would never meet it."""
    is_late = threading.Event()

    def cut() -> None:
        is_late.set()
        with contextlib.suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    sock.settimeout(None)
    with sock.dup() as handle:  # TLS takes over the original.
        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if is_late.is_set():
                raise TimeoutError(f"no complete answer came within {MAX_SECONDS:g} seconds")
