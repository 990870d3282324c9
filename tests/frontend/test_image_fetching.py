"""URLs are fetched only from where they may be. Every connection goes to the test's own server."""

import socket
from urllib.parse import quote

import pytest

from batchgen.frontend.images import fetching
from batchgen.frontend.images.loading import load_image, with_data
from batchgen.protocol.errors import RequestError
from batchgen.protocol.images import ImageInput
from image_server import PUBLIC, serving
from pictures import RED


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def outcome(url, *hosts):
    try:
        return load_image(with_data(ImageInput.of_url(url, hosts))).getpixel((0, 0))
    except RequestError as error:
        assert error.code == "invalid_image"
        return str(error)


def test_a_public_host_is_fetched(server):
    assert outcome("http://ann:p%40ss@Public.test:81/a b/é.png?sig=a%2Fb#top") == RED
    [(path, headers)] = server.seen
    assert path == "/a%20b/%C3%A9.png?sig=a%2Fb"
    assert (headers["Host"], headers["Authorization"]) == ("public.test:81", "Basic YW5uOnBAc3M=")


def test_private_addresses_are_never_dialled(server):
    private = """127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1
        ::1 :: fe80::1%1 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
        2002:7f00:1::"""
    for address in private.split():
        for answer in ([address], [PUBLIC, address]):
            server.names["any.test"] = answer
            assert "--allowed-media-domains any.test" in outcome("http://any.test/a.png")
    assert "private address" in outcome("http://public.test@127.0.0.1/a.png")
    assert server.dialled == []
    for address in ("2606:2800:220:1::1", f"64:ff9b::{PUBLIC}"):
        server.names["any.test"] = [address]
        assert outcome("http://any.test/a.png") == RED


def test_the_checked_address_is_the_one_dialled(server, monkeypatch):
    answers = iter([PUBLIC, "127.0.0.1"])
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (next(answers),))])
    assert outcome("http://rebinding.test/a.png") == RED
    assert server.dialled == [PUBLIC]


def test_allowed_hosts_and_redirects(server):
    to_inner = "http://ann:pass@public.test/to?" + quote("http://inner.test/a.png")
    assert "inner.test has a private address" in outcome(to_inner)
    assert "inner.test is not among the allowed" in outcome(to_inner, "public.test")
    assert "public.test is not among the allowed" in outcome(to_inner, "inner.test")
    assert "http or https" in outcome("http://public.test/to?file:///a.png")
    assert "redirects more than" in outcome("http://public.test/loop")
    assert set(server.dialled) == {PUBLIC}
    assert outcome(to_inner, "public.test", "inner.test") == RED
    assert "Authorization" not in server.seen[-1][1]


def test_only_a_passing_failure_is_retried(server):
    server.statuses = [503, 429]
    assert outcome("http://public.test/a.png") == RED
    server.statuses = [404, 200]
    assert "status 404" in outcome("http://public.test/a.png")
    server.statuses = [500, 500, 500, 200]
    assert "status 500, in 3 attempts" in outcome("http://public.test/a.png")
    assert "not known" in outcome("http://dead.test/a.png")


def test_limits(monkeypatch):
    assert "cut short" in outcome("http://public.test/cut")
    assert "2 pages" in outcome("http://public.test/two.pdf")
    assert outcome("http://public.test/unsized") == RED
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 30)
    for path in ("a.png", "unsized"):
        assert "limit of 30 bytes" in outcome(f"http://public.test/{path}")
    monkeypatch.setattr(fetching, "MAX_SECONDS", 0.1)
    assert "within 0.1 seconds" in outcome("http://public.test/trickle")


def test_no_message_shows_a_secret(server):
    server.statuses = [403]
    for url in (
        "http://ann:SECRET@public.test/a.png?token=SECRET#SECRET",
        "http://ann:SECRET@inner.test/a.png?SECRET",
        "http://ann:SECRET/x@public.test/a.png",
        "http://[SECRET/a.png",
    ):
        assert "SECRET" not in outcome(url) + repr(ImageInput.of_url(url))
