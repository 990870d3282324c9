"""`batchgen embed` and `batchgen classify`: `run`, with only the flags that apply."""

from typing import Any

from batchgen.cli.command import Parameters, flags_of, with_flags
from batchgen.cli.run import run
from batchgen.job.rows import Rows
from batchgen.protocol.options import Options
from batchgen.protocol.schema import ENGINE, MODEL, POOLING, SCALING

_FLAGS_OF_RUN = """input_file input_format encoding limit prompt prompt_field id_field template
    messages chat system truncate chat_template chat_template_kwargs output_file output_format flat
    overwrite summary shard data_parallel_size ray_address config quiet verbose""".split()  # noqa: SIM905
_ONLY_FOR_RUN = ("convert", "speculate", "draft_model")


def _shared_flags() -> Parameters:
    """A new option of the model or the engine is among these, unless it is `_ONLY_FOR_RUN`."""
    wanted = flags_of(Options, MODEL, ENGINE, SCALING).keys() - _ONLY_FOR_RUN | {*_FLAGS_OF_RUN}
    return {name: one for name, one in flags_of(run).items() if name in wanted}


@with_flags(_shared_flags(), flags_of(Options, POOLING))
def embed(**values: Any) -> None:
    """Compute an embedding for every text in a file.

    The pooling, the dense layers, the normalising and the prompts come from the model's
    sentence-transformers files. Inputs, outputs, resuming and the exit status are those of run.
    """
    run(convert="embed", **values)


@with_flags(_shared_flags(), flags_of(Rows, POOLING))
def classify(**values: Any) -> None:
    """Run a classifier, a reranker or a reward model on every row of a file.

    A model with one output gives score, its raw logit. Any other gives label and probs.
    Inputs, outputs, resuming and the exit status are those of run.
    """
    run(convert="classify", **values)
