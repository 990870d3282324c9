"""The request lines of OpenAI's Batch format."""

from typing import Any

from batchgen.formats.fields import chat_options, sampling_params, typed
from batchgen.formats.openai import pooling, responses
from batchgen.formats.openai.endpoints import BY_URL, CHAT, COMPLETIONS, RESPONSES
from batchgen.formats.openai.parts import prompts_of
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.prompt import Prompt, prompt_of
from batchgen.protocol.request import Api

KEYS = ("custom_id", "method", "url", "body")

_PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", RESPONSES: "input"}
# These never change what is generated. The last four are vLLM's.
_BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("priority", "request_id", "session_id", "cache_salt"),
)
# For each of these fields, the values that turn it off. They are accepted, and override flags.
_OFF: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
    "include_reasoning": (True,),
    "background": (False,),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "spaces_between_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
}
_NO_HISTORY = "put the earlier turns in input"
_REMEDIES = {
    "functions": "give tools",
    "function_call": "give tool_choice",
    "truncation": "pass --truncate left",
    "truncate_prompt_tokens": "pass --truncate",
    "previous_response_id": _NO_HISTORY,
    "conversation": _NO_HISTORY,
    "documents": "put it in chat_template_kwargs",
    "chat_template": "pass --chat-template",
}


def is_batch_line(line: dict[str, Any]) -> bool:
    return "custom_id" in line and ("body" in line or line.get("method") == "POST")


def api_of(line: dict[str, Any]) -> Api:
    """With no known URL it is judged by the body, so that the line still gets an OpenAI result."""
    body = line["body"] if isinstance(line.get("body"), dict) else {}
    if api := BY_URL.get(_url(line)):
        return api
    if "input" in body and "messages" not in body:
        return RESPONSES
    return CHAT if body.get("prompt") is None else COMPLETIONS


def parse(line: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns fields for a `Request`, and the chat options to apply to its prompt."""
    api = api_of(line)
    if _url(line) not in ("", api.name):
        known = f"one of {', '.join(BY_URL)}"
        raise RequestError(f"the url {shown(line['url'])} is not {known}", "unsupported")
    if str(line.get("method") or "POST").upper() != "POST":
        raise RequestError(f"method must be POST, not {shown(line['method'])}")
    if not isinstance(line.get("body"), dict):
        raise RequestError(f"body must be an object, not {shown(line.get('body'))}")
    body = {name: value for name, value in line["body"].items() if name not in _BOOKKEEPING}
    if api.gives != "text":
        return pooling.parse_body(api, body), {}
    if body.get(_PROMPT_FIELDS[api]) is None:
        raise RequestError(f"the body of a {api.name} request needs {_PROMPT_FIELDS[api]}")
    if api == RESPONSES:
        body = responses.as_chat_body(body)
    is_chat = api != COMPLETIONS
    given = body.pop("messages" if is_chat else "prompt")

    declined = {name for name, value in body.items() if value in _OFF.get(name, ())}
    if typed(body.get("logprobs")) is False:  # 0 is not off: it asks for the chosen token's.
        declined.add("logprobs")
    body = {k: v for k, v in body.items() if v is not None and k not in declined}
    if is_chat and typed(body.get("logprobs")) is True:
        body["logprobs"] = body.pop("top_logprobs", 0)
    echo = False if is_chat else typed(body.pop("echo", False))
    if not isinstance(echo, bool):
        raise RequestError(f"echo must be true or false, not {shown(echo)}")
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    _refuse_unsupported(body)

    prompt = _conversation(given) if is_chat else prompts_of(given)
    params, options = sampling_params(body), chat_options(body)
    fields = {
        "prompt": prompt,
        "params": params,
        "echo": echo,
        "declined": frozenset(declined | ({"n"} if api == RESPONSES else set())),
        "repeated": responses.repeated(line["body"], params) if api == RESPONSES else {},
    }
    return fields, options


def _url(line: dict[str, Any]) -> str:
    url = str(line.get("url") or "").rstrip("/")
    return "/v1" + url if "/v1" + url in BY_URL else url


def _refuse_unsupported(body: dict[str, Any]) -> None:
    if "top_logprobs" in body:
        raise RequestError("top_logprobs needs a chat request with logprobs set to true")
    for name in body:
        if name in ("return_token_ids", "prompt_logprobs", "score_continuation", "score_choices"):
            raise RequestError(f"an OpenAI result has no place for {name}", "unsupported")
        if name in _REMEDIES:
            message = f"the option {shown(name)} is not supported: {_REMEDIES[name]}"
            raise RequestError(message, "unsupported")


def _conversation(messages: Any) -> Prompt:
    if isinstance(messages, list):  # Open models know OpenAI's developer role as system.
        messages = [
            m | {"role": "system"} if isinstance(m, dict) and m.get("role") == "developer" else m
            for m in messages
        ]
    return prompt_of({"messages": messages})
