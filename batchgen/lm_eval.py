"""batchgen as a model for EleutherAI's lm-evaluation-harness.

Importing this module registers the model `batchgen`. The harness has no way to find a model in
another package, so `python -m batchgen.lm_eval` registers it and then runs the harness's own
command line. Text is tokenised and cut as by the harness's `hf` model, so that scores agree.
"""

import contextlib
import hashlib
import inspect
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from batchgen import __version__
from batchgen.llm import LLM
from batchgen.platforms.cuda import CudaPlatform, RocmPlatform
from batchgen.protocol.conversation import checked_messages
from batchgen.protocol.errors import BatchgenError, UsageError, shown
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Result, Score
from batchgen.protocol.sampling_params import SamplingParams

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    _remedy = f"{error}: pip install 'batchgen[lm-eval]'"
    if __name__ == "__main__":
        sys.exit(f"Error: {_remedy}")
    raise ModuleNotFoundError(_remedy) from None

__all__ = ["BatchgenLM"]

log = logging.getLogger("batchgen")

Tokens = list[int]

# The harness cuts prompts by its own rules, so `truncate` would never apply.
_ENGINE_OPTIONS = inspect.signature(LLM).parameters.keys() - {"model", "truncate"}
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "min_tokens",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class BatchgenLM(TemplateLM):  # type: ignore[misc]
    """`options` are the keyword arguments of `LLM`. docs/lm-eval.md describes the others."""

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        device: str = "auto",
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not pretrained:
            raise UsageError("name the model: --model_args pretrained=NAME")
        if unknown := options.keys() - _ENGINE_OPTIONS:
            raise UsageError(f"batchgen has no model argument {shown(min(unknown))}")
        if not isinstance(think_end_token, str | None):
            raise UsageError(f"think_end_token must be text, not {shown(think_end_token)}")
        _set_once(options, "max_model_len", "max_length", max_length)
        _set_once(options, "max_num_seqs", "batch_size", _max_num_seqs(batch_size))
        _set_once(options, "max_num_seqs", "max_batch_size", max_batch_size)
        if device == "cuda:0" and not (CudaPlatform.is_present() or RocmPlatform.is_present()):
            log.warning("The harness's default device, cuda:0, is absent, so batchgen chooses one.")
            device = "auto"

        self._llm = LLM(pretrained, device=device, **options)
        self._engine_config = self._llm._llm_engine.config
        text = self._llm._llm_engine.input_processor.tokenizer
        if text is None:
            raise UsageError(f"{pretrained} has no tokenizer: name one with tokenizer=NAME")
        self.tokenizer, self._text = text.inner, text
        self.max_length = self._engine_config.context
        self._adds_special_tokens = add_bos_token is None or bool(add_bos_token)
        self._think_end_token = think_end_token

    @property
    def eot_token_id(self) -> int:
        token: int = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        """The context of a text that has none."""
        token: int | None = self.tokenizer.bos_token_id
        return self.eot_token_id if token is None else token

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of rendered prompts by this."""
        template = self.tokenizer.chat_template or self._text.chat.text or None
        rendering = repr((template, self._text.chat.variables)).encode()
        name = self.tokenizer.name_or_path.replace("/", "__")
        return f"{name}-{hashlib.sha256(rendering).hexdigest()[:8]}"

    def get_model_info(self) -> dict[str, Any]:
        return {"batchgen_version": __version__, "model_dtype": str(self._engine_config.ops.dtype)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> Tokens:
        if add_special_tokens is None:  # A chat template may have written the BOS already.
            has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._adds_special_tokens and not has_prefix
        return self._text.encode(string, add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        chat = Chat(
            checked_messages("the conversation", chat_history),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return self._text.chat.render(chat)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, Tokens, Tokens]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        answers = []
        scores = self._scores([(context, rest) for _, context, rest in requests], disable_tqdm)
        for (key, _, _), answer in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, answer)
            answers.append(answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(*request.args) for request in requests]
        scores = self._scores([pair for windows in documents for pair in windows], disable_tqdm)
        totals = []
        for request, windows in zip(requests, documents, strict=True):
            totals.append(sum(logprob for logprob, _ in itertools.islice(scores, len(windows))))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        next(scores, None)  # The progress bar ends only when it is asked for more.
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        work = [self._generation(*request.args) for request in requests]
        texts, results = [], self._run(work, len(work), "Generating", disable_tqdm)
        for request, (_, params), result in zip(requests, work, results, strict=True):
            # Unlike `text`, this loses a SentencePiece model's leading space, as tasks expect.
            whole = self.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(whole, params.stop, self._think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _windows(self, text: str) -> list[tuple[Tokens, Tokens]]:
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def _scores(
        self, pairs: list[tuple[Tokens, Tokens]], quiet: bool
    ) -> Iterator[tuple[float, bool]]:
        # The last token is scored and never fed, so it needs no place in the context.
        work = (
            (self._cut(context, len(rest) - 1), SamplingParams(score_continuation=rest))
            for context, rest in pairs
        )
        for result in self._run(work, len(pairs), "Scoring", quiet):
            if not isinstance(result.score, Score):
                raise BatchgenError(f"request {result.id} gave no score")
            yield result.score.logprob, result.score.is_greedy

    def _generation(self, context: str, settings: dict[str, Any]) -> tuple[Tokens, SamplingParams]:
        params = _sampling_params(settings)
        return self._cut(self.tok_encode(context), params.max_tokens or 0), params

    def _cut(self, context: Tokens, reserved: int) -> Tokens:
        room = self.max_length - reserved
        if room < 1:
            raise UsageError(
                f"{reserved:,} tokens to generate or score leave no room for a prompt in a context "
                f"of {self.max_length:,}: raise max_length, or lower max_gen_toks"
            )
        if len(context) > room:
            log.warning("A prompt of %d tokens is cut to its last %d.", len(context), room)
        return context[-room:] or [self.prefix_token_id]

    def _run(
        self, work: Iterable[tuple[Tokens, SamplingParams]], total: int, title: str, quiet: bool
    ) -> Iterator[Result]:
        """Results come as they are ready, so the harness's cache keeps an interrupted run's."""
        requests = (self._llm._request(*pair) for pair in work)
        with contextlib.closing(self._llm._run(requests)) as results:
            for result in tqdm(results, title, total, disable=quiet):
                if result.error:  # A metric over the rest would look valid.
                    raise BatchgenError(f"a request failed: {result.error.message}")
                yield result


def _sampling_params(task_settings: dict[str, Any]) -> SamplingParams:
    settings = dict(normalize_gen_kwargs(task_settings))
    stop, max_tokens = settings.pop("until"), settings.pop("max_gen_toks")
    if not settings.pop("do_sample"):
        settings["temperature"] = 0
    elif not settings.get("temperature"):
        raise UsageError("do_sample needs a temperature above 0")
    if settings.get("num_beams") == 1:
        del settings["num_beams"]
    _set_once(settings, "min_tokens", "min_new_tokens", settings.pop("min_new_tokens", None))
    if unknown := settings.keys() - _SAMPLING:
        raise UsageError(f"batchgen does not support the generation setting {shown(min(unknown))}")
    return SamplingParams(stop=list(filter(None, stop)), max_tokens=max_tokens, **settings)


def _max_num_seqs(batch_size: int | str) -> int | None:
    """The harness passes 1 when its user has not chosen."""
    size = str(batch_size)
    if size == "1" or size.startswith("auto"):
        return None
    if not size.isdecimal():
        raise UsageError(f"batch_size must be a number or auto, not {shown(batch_size)}")
    return int(size)


def _set_once(options: dict[str, Any], name: str, alias: str, value: Any) -> None:
    if value is not None and options.setdefault(name, value) != value:
        raise UsageError(f"{alias} is {value}, but {name} is already {options[name]}")


register_model("batchgen")(BatchgenLM)

if __name__ == "__main__":
    try:
        cli_evaluate()
    except BatchgenError as failure:
        print(f"Error: {failure}", file=sys.stderr)
        sys.exit(2 if isinstance(failure, UsageError) else 1)
