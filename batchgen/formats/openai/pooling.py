"""Batch lines for OpenAI's /v1/embeddings, and for vLLM's /v1/score and /v1/rerank."""

import base64
from typing import Any

import numpy as np
from msgspec import Meta, Struct

from batchgen.formats.openai.endpoints import EMBEDDINGS, RERANK, SCORE
from batchgen.formats.openai.parts import prompts_of
from batchgen.formats.validation import validated
from batchgen.formats.vectors import as_numbers
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.logprobs import shortest_decimals
from batchgen.protocol.prompt import Several, pairs_of, prompt_of
from batchgen.protocol.request import Api, Request, Result, Usage
from batchgen.protocol.sampling_params import MAX_SAMPLES
from batchgen.protocol.schema import type_check

_FIELDS = {
    EMBEDDINGS: {"input", "messages", "dimensions", "encoding_format"},
    SCORE: {"text_1", "text_2", "queries", "documents"},
    RERANK: {"query", "documents", "top_n"},
}
_positive = type_check(int, Meta(ge=1))
_count = type_check(int, Meta(ge=0))


def parse_body(api: Api, body: dict[str, Any]) -> dict[str, Any]:
    """Fields for a `Request`. Its `repeated` has what the result's shape depends on."""
    body = {name: value for name, value in body.items() if value is not None}
    if unknown := body.keys() - _FIELDS[api]:
        remedy = ": pass --truncate" * ("truncate_prompt_tokens" in unknown)
        fault = f"{api.name} has no option {shown(min(unknown))}{remedy}"
        raise RequestError(fault, "unsupported")

    def one_of(*names: str) -> Any:
        if len(given := body.keys() & names) != 1:
            raise RequestError(f"the body of a {api.name} request needs {' or '.join(names)}")
        return body[given.pop()]

    fields: dict[str, Any] = {"declined": frozenset(), "repeated": {}}
    if api == EMBEDDINGS:
        given = one_of("input", "messages")
        prompts = prompts_of(given) if "input" in body else Several((prompt_of(body),))
        if "dimensions" in body:
            fields["dimensions"] = _positive("dimensions", body["dimensions"])
        if (form := body.get("encoding_format", "float")) not in ("float", "base64"):
            raise RequestError(f"encoding_format must be float or base64, not {shown(form)}")
        fields["repeated"] = {"base64": form == "base64"}
    elif api == SCORE:
        prompts = Several((*pairs_of(one_of("text_1", "queries"), one_of("text_2", "documents")),))
    else:
        pairs = pairs_of([one_of("query")], one_of("documents"))
        prompts, top = Several((*pairs,)), _count("top_n", body.get("top_n", 0))
        fields["repeated"] = {"documents": [pair.second for pair in pairs], "top_n": top}
    if len(prompts.prompts) > MAX_SAMPLES:
        raise RequestError(f"a request may have {MAX_SAMPLES:,} inputs")
    return fields | {"prompt": prompts}


def pooled_body(request: Request, result: Result, usage: Usage) -> dict[str, Any]:
    asked, scores = request.repeated, result.scores or []
    counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
    if request.api == RERANK:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        ranked = [
            {"index": i, "document": {"text": asked["documents"][i]}, "relevance_score": scores[i]}
            for i in best[: asked["top_n"] or None]
        ]
        return {"results": ranked, "usage": counts}
    kind = "score" if request.api == SCORE else "embedding"
    values: list[Any] = [*scores] or [
        base64.b64encode(vector).decode() if asked["base64"] else as_numbers(vector)
        for vector in result.vectors or ()
    ]
    data = [{"index": index, "object": kind, kind: value} for index, value in enumerate(values)]
    return {"object": "list", "created": 0, "data": data, "usage": counts}


class _Pooled(Struct):
    index: int
    embedding: list[float] | bytes | None = None
    score: float | None = None
    relevance_score: float | None = None


def pooled_outcome(body: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `pooled_body`, for `compare` and for tables."""
    items = validated(list[_Pooled], body.get("data") or body.get("results"))
    items.sort(key=lambda item: item.index)
    outcome: dict[str, Any] = {"outputs": [], "usage": body.get("usage"), "error": None}
    vectors = [
        shortest_decimals(np.frombuffer(one, np.float32)) if isinstance(one, bytes) else one
        for item in items
        if (one := item.embedding)
    ]
    if vectors:
        return outcome | (
            {"embeddings": vectors} if len(vectors) > 1 else {"embedding": vectors[0]}
        )
    return outcome | {"scores": [i.relevance_score if i.score is None else i.score for i in items]}
