"""How a token is spelt in logprobs, where it may hold only part of a character."""

import re


def token_text(data: bytes) -> str:
    """A token that holds only part of a character is spelt out, in the way that OpenAI does it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_bytes(text: str) -> bytes:
    spelt = re.fullmatch(r"bytes:((?:\\x[0-9a-f]{2})+)", text)
    return bytes.fromhex(spelt[1].replace("\\x", "")) if spelt else text.encode()
