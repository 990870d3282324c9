"""The endpoints that a Batch line can name. The rest of batchgen knows each only as an `Api`."""

from batchgen.protocol.request import UNLIMITED, Api
from batchgen.protocol.sampling_params import SamplingParams

_NO_LIMIT = SamplingParams(temperature=1, max_tokens=UNLIMITED)
CHAT = Api("/v1/chat/completions", defaults=_NO_LIMIT)
COMPLETIONS = Api(
    "/v1/completions", splits_reasoning=False, defaults=SamplingParams(temperature=1, max_tokens=16)
)
RESPONSES = Api("/v1/responses", splits_reasoning=True, defaults=_NO_LIMIT)
EMBEDDINGS = Api("/v1/embeddings", gives="embeddings")
SCORE = Api("/v1/score", gives="scores")
RERANK = Api("/v1/rerank", gives="scores")
BY_URL = {api.name: api for api in (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, SCORE, RERANK)}
