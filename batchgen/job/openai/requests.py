"""The request lines of OpenAI's Batch format."""

from typing import Any

from batchgen.data.errors import RequestError, shown
from batchgen.data.prompt import Prompt, Several, prompt_of
from batchgen.data.sampling_params import SamplingParams
from batchgen.job.fields import sampling_params, typed

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = ("custom_id", "method", "url", "body")

_DEFAULTS = {
    CHAT: SamplingParams(temperature=1, max_tokens=2**62),  # up to the end of the context
    COMPLETIONS: SamplingParams(temperature=1, max_tokens=16),
}
# These never change what is generated.
_BOOKKEEPING = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
)
# These are honoured only with a value that asks for nothing.
_OFF: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}


def endpoint_of(line: dict[str, Any]) -> str:
    """By the body, so that even a line with a wrong URL gets a result of this format."""
    body = line.get("body")
    return COMPLETIONS if isinstance(body, dict) and "prompt" in body else CHAT


def parse(line: dict[str, Any]) -> dict[str, Any]:
    """Fields of a `Request`."""
    endpoint = endpoint_of(line)
    url = str(line.get("url") or endpoint).rstrip("/")
    if url not in _DEFAULTS and "/v1" + url not in _DEFAULTS:
        raise RequestError(f"the url {shown(url)} is not {CHAT} or {COMPLETIONS}", "unsupported")
    if str(line.get("method") or "POST").upper() != "POST":
        raise RequestError(f"method must be POST, not {shown(line['method'])}")
    if not isinstance(line.get("body"), dict):
        raise RequestError(f"body must be an object, not {shown(line.get('body'))}")
    body = {name: value for name, value in line["body"].items() if name not in _BOOKKEEPING}
    field = "messages" if "/chat/" in url else "prompt"
    if body.get(field) is None:
        raise RequestError(f"the body of a {url} request needs {field}")
    given = body.pop(field)

    declined = {name for name, value in body.items() if value in _OFF.get(name, ())}
    if typed(body.get("logprobs")) is False:  # 0 is not off: it asks for the chosen token's.
        declined.add("logprobs")
    body = {k: v for k, v in body.items() if v is not None and k not in declined}
    if field == "messages" and typed(body.get("logprobs")) is True:
        body["logprobs"] = body.pop("top_logprobs", 0)
    if "top_logprobs" in body:
        raise RequestError("top_logprobs needs a chat request with logprobs set to true")
    echo = typed(body.pop("echo", False)) if field == "prompt" else False
    if not isinstance(echo, bool):
        raise RequestError(f"echo must be true or false, not {shown(echo)}")
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    for name in ("return_token_ids", "prompt_logprobs", "score_continuation"):
        if name in body:
            raise RequestError(f"an OpenAI result has no place for {name}", "unsupported")
    prompt = _conversation(given) if field == "messages" else _completion_prompts(given)
    return {
        "prompt": prompt,
        "params": sampling_params(body),
        "fallback": _DEFAULTS[endpoint],
        "echo": echo,
        "declined": frozenset(declined),
    }


def _conversation(messages: Any) -> Prompt:
    if isinstance(messages, list):  # Open models know OpenAI's developer role as system.
        messages = [
            m | {"role": "system"} if isinstance(m, dict) and m.get("role") == "developer" else m
            for m in messages
        ]
    return prompt_of({"messages": messages})


def _completion_prompts(given: Any) -> Several:
    """Text, token ids, or a list of either."""
    is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
    return Several(
        tuple(
            prompt_of(
                {"prompt_token_ids": typed(one)} if isinstance(one, list) else {"prompt": one}
            )
            for one in (given if is_many else [given])
        )
    )
