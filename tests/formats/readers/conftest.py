import pytest

from input_files import requests_in


@pytest.fixture
def read(tmp_path):
    """read(name, text or bytes, **flags) gives the requests in such a file."""

    def requests(name, content, **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return requests_in(tmp_path / name, **flags)

    return requests
