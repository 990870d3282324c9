"""The Python interface: text in, text out."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from batchgen.engine.interface import Stats
from batchgen.engine.llm_engine import LLMEngine
from batchgen.engine.shared import SharedEngine
from batchgen.frontend.prompts.chat import read_chat_template
from batchgen.job.images import ImageReader
from batchgen.job.programs.engine import ProgramEngine
from batchgen.job.programs.in_memory import output_rows, row_requests
from batchgen.job.programs.program import UserProgram
from batchgen.job.rows import Rows
from batchgen.job.window import Window
from batchgen.platforms.garbage import making_lasting_objects, rare_collections
from batchgen.protocol.errors import BatchgenError, RequestError, UsageError
from batchgen.protocol.images import PDF_DPI, checked_hosts
from batchgen.protocol.options import Options
from batchgen.protocol.pooling import activity
from batchgen.protocol.prompt import (
    Chat,
    Prompt,
    checked_chat_options,
    is_conversation,
    pairs_of,
    with_options,
)
from batchgen.protocol.python_arguments import check_params
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import NO_PARAMS, SamplingParams
from batchgen.protocol.schema import fields_of, plain
from batchgen.protocol.vllm_arguments import takes_keywords

log = logging.getLogger("batchgen")

PathLike = str | os.PathLike[str]
PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
ParamsLike = SamplingParams | Sequence[SamplingParams] | None
TqdmLike = bool | Callable[..., Any]

_ENGINE_KEYWORDS = [one for one in fields_of(Options).values() if one.flag and one.name != "model"]
_CHAT_KEYWORDS = [one for one in fields_of(Chat).values() if one.name != "messages"]
_UNBOUNDED = math.inf  # the window of a call that holds all its prompts and results anyway


class LLM:
    """A loaded model with its engine. Only one thread can use it at a time.

    Each argument means what the flag of the same name means to `batchgen run`. A wrong value
    raises `ValueError`, and a model that cannot be loaded raises `BatchgenError`.
    """

    @takes_keywords(_ENGINE_KEYWORDS)
    def __init__(
        self,
        model: PathLike,
        *,
        allowed_local_media_path: PathLike | None = None,
        allowed_media_domains: Iterable[str] | None = None,
        pdf_dpi: int = PDF_DPI,
        **options: Any,
    ) -> None:
        self._image_reader = ImageReader(
            folder=os.curdir,
            allowed_folder=os.fspath(allowed_local_media_path or os.curdir),
            allowed_hosts=checked_hosts(allowed_media_domains or ()),
            dpi=Rows(pdf_dpi=pdf_dpi).pdf_dpi,
        )
        self._flags = SamplingParams(return_token_ids=True)
        self._llm_engine = LLMEngine(Options(model=os.fspath(model), **options), self._flags)
        self._core = self._llm_engine.core  # Load the weights now.
        self._shared = SharedEngine(self._llm_engine)
        self._ids = itertools.count()
        self._lock = threading.RLock()  # A stream's source may itself call `generate`.

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        tokenizer = self._llm_engine.input_processor.tokenizer
        if tokenizer is None:
            raise BatchgenError("the model has no tokenizer: name one with `tokenizer`")
        return tokenizer.inner

    def get_default_sampling_params(self) -> SamplingParams:
        """A new object with what the model's generation_config.json sets. The rest is `None`."""
        return SamplingParams(**self._llm_engine.input_processor.resolver.model_defaults)

    @takes_keywords()
    def generate(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
    ) -> list[Result]:
        """One result for each prompt, in order. A prompt that fails has `error` set.

        A prompt is text, a list of token ids, a conversation, or a dict with one of `prompt`,
        `messages` and `prompt_token_ids`. Images are parts of a message, or are in a dict's
        `multi_modal_data`. `sampling_params` is one for all, or one for each.
        `use_tqdm` may be a function that makes the progress bar.
        """
        self._require(None)
        listed = list(_each_prompt(prompts))
        if isinstance(sampling_params, Mapping) or not isinstance(sampling_params, Iterable):
            each: Sequence[Any] = [sampling_params] * len(listed)
        else:
            each = list(sampling_params)
        if len(each) != len(listed):
            raise UsageError(f"there are {len(listed)} prompts but {len(each)} SamplingParams")

        for params in each:
            check_params(params)

        requests = map(self._request, listed, each)  # Most are checked while the device is at work.
        return self._all(requests, len(listed), use_tqdm)

    def _all(self, requests: Iterable[Request], total: int, use_tqdm: TqdmLike) -> list[Result]:
        title = activity(self._llm_engine.config.model_config.pooling)
        progress = _progress(use_tqdm, title, total, self._llm_engine.stats)
        with self._alone(), making_lasting_objects(), progress as on_poll:
            return list(self._run(requests, _UNBOUNDED, on_poll))

    @takes_keywords(_CHAT_KEYWORDS)
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        **chat_options: Any,
    ) -> list[Result]:
        """Like `generate`, for one conversation or a list of them.

        The chat options apply to every conversation. To vary them, give `generate` dicts that
        have `messages` and options.
        """
        options = checked_chat_options(chat_options)
        with_options(Chat([]), options)  # Options that clash would fail every conversation.
        if (template := chat_options.get("chat_template")) is not None:
            options["chat_template"] = read_chat_template(os.fspath(template))
        messages = _column(messages)
        listed: list[Any] = [messages] if isinstance(messages, str | Mapping) else list(messages)
        conversations = [listed] if is_conversation(listed) else listed
        prompts = [{"messages": conversation, **options} for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    @takes_keywords()
    def embed(
        self, prompts: PromptLike | Iterable[PromptLike], *, use_tqdm: TqdmLike = True
    ) -> list[Result]:
        """Like `generate`. Each result has `embedding`."""
        return self._pool("embed", prompts, use_tqdm)

    @takes_keywords()
    def classify(
        self, prompts: PromptLike | Iterable[PromptLike], *, use_tqdm: TqdmLike = True
    ) -> list[Result]:
        """Like `generate`. Each result has `label` and `probs`, or with one output `score`."""
        return self._pool("classify", prompts, use_tqdm)

    @takes_keywords()
    def score(
        self, first: str | Iterable[str], second: str | Iterable[str], *, use_tqdm: TqdmLike = True
    ) -> list[Result]:
        """`classify` for pairs of texts. A single first text goes with every second one."""
        self._require("classify")
        pairs = pairs_of([*_each_prompt(first)], [*_each_prompt(second)])
        requests = (Request(next(self._ids), pair, NO_PARAMS) for pair in pairs)
        return self._all(requests, len(pairs), use_tqdm)

    def _pool(self, method: str, prompts: object, use_tqdm: TqdmLike) -> list[Result]:
        self._require(method)
        listed = list(_each_prompt(prompts))
        requests = (self._request(prompt, None) for prompt in listed)
        return self._all(requests, len(listed), use_tqdm)

    def _require(self, method: str | None) -> None:
        """`None` stands for generating."""
        pooling = self._llm_engine.config.model_config.pooling
        if pooling and method != pooling.command:
            raise UsageError(f"this model is loaded to {pooling.command}: call `{pooling.command}`")
        if method and not pooling:
            raise UsageError(f'this model is loaded to generate: give `LLM` convert="{method}"')

    @takes_keywords()
    def stream(
        self, prompts: Iterable[PromptLike], sampling_params: SamplingParams | None = None
    ) -> Generator[Result, None, None]:
        """Yield results in order, reading `prompts` only as far ahead as the engine needs."""
        check_params(sampling_params)
        params = copy.copy(sampling_params)  # The caller may change its own meanwhile.
        return self._run(
            (self._request(prompt, params) for prompt in _each_prompt(prompts)), width=1
        )

    @takes_keywords()
    def map(
        self,
        function: Callable[[Any, Any], Awaitable[Any]],
        rows: Iterable[Mapping[str, Any]],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
    ) -> list[dict[str, Any]]:
        """Run `await function(row, llm)` for each row, many at once, as `--program` does.

        `rows` are dicts, or a pandas or Arrow table. The result has the rows of `--program`'s
        output, in order. Nothing is journalled.
        """
        self._require(None)
        program = UserProgram(function, Rows(), lambda file: self._image_reader)
        requests = row_requests(rows)
        with self._alone(), contextlib.ExitStack() as stack:
            caller = self._shared.open()
            stack.callback(setattr, caller, "is_closed", True)
            engine = stack.enter_context(contextlib.closing(ProgramEngine(caller, program)))
            progress = _progress(use_tqdm, "Generating", len(requests), engine.stats)
            on_poll = stack.enter_context(progress)
            stack.enter_context(rare_collections())
            blocks = Window(engine, self._flags, _UNBOUNDED).run(requests, on_poll)
            finished = itertools.chain.from_iterable(blocks)
            return [
                row
                for request, result in finished
                for row in output_rows(_failure(request, result) if result.error else result)
            ]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise BatchgenError(
                "another thread is using this LLM: give all the prompts to one call, which batches "
                "them, or make the threads take turns with a lock"
            )
        try:
            yield
        finally:
            self._lock.release()

    def _request(self, prompt: object, params: SamplingParams | None) -> Request:
        checked: Prompt | RequestError
        try:
            checked, images = self._image_reader.from_python(prompt)
        except RequestError as error:
            checked, images = error, ()
        params = params or NO_PARAMS
        return Request(next(self._ids), checked, params, returns_prompt=True, images=images)

    def _run(
        self,
        requests: Iterable[Request],
        width: float = 1,
        on_poll: Callable[[], object] = lambda: None,
    ) -> Generator[Result, None, None]:
        with self._alone():
            caller = self._shared.open()
        blocks = Window(caller, self._flags, width).run(requests, on_poll)
        try:
            with rare_collections():
                while True:
                    with self._alone():
                        caller.is_paused = False
                        if not (finished := next(blocks, None)):
                            return
                        caller.is_paused = True
                    for request, result in finished:
                        yield _failure(request, result) if result.error else result
        finally:
            caller.is_closed = True


def _failure(request: Request, result: Result) -> Result:
    log.warning("Request %s failed: %s", result.id, result.error and result.error.message)
    prompt = request.prompt
    return dataclasses.replace(result, prompt=prompt) if isinstance(prompt, str) else result


@contextlib.contextmanager
def _progress(
    use_tqdm: bool | Callable[..., Any], title: str, total: int, stats: Stats
) -> Iterator[Callable[[], None]]:
    """Yields what to call after each poll."""
    if not use_tqdm:
        yield lambda: None
        return
    make_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, miniters=0)
    with contextlib.closing(make_bar(total=total, desc=title)) as bar:
        yield _ProgressBar(bar, stats).update


class _ProgressBar:
    """Counts requests, and shows tokens a second."""

    def __init__(self, bar: Any, stats: Stats) -> None:
        self._bar, self._stats, self._before = bar, stats, copy.copy(stats)
        self._began = time.monotonic()

    def update(self) -> None:
        stats, before, seconds = self._stats, self._before, time.monotonic() - self._began
        rate_in = (stats.prompt_tokens - before.prompt_tokens) / seconds
        rate_out = (stats.output_tokens - before.output_tokens) / seconds
        self._bar.postfix = f"{rate_in:,.0f} in + {rate_out:,.0f} out tok/s"
        self._bar.update(min(stats.done - before.done, self._bar.total) - self._bar.n)


def _column(prompts: Any) -> Any:
    """An array as a list. A table is refused: iterating over it gives columns, or their names."""
    if hasattr(prompts, "columns"):
        raise UsageError(
            f"the prompts are a whole {type(prompts).__name__}: give one of its columns as a list, "
            'such as table["prompt"]'
        )
    return prompts.to_pylist() if hasattr(prompts, "to_pylist") else plain(prompts)


def _each_prompt(prompts: Any) -> Iterable[Any]:
    prompts = _column(prompts)
    first = plain(prompts[0]) if isinstance(prompts, list | tuple) and prompts else None
    is_part = type(first) is int or (isinstance(first, Mapping) and "role" in first)
    return [prompts] if is_part or isinstance(prompts, str | bytes | Mapping) else prompts
