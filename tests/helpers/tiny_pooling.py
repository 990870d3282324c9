"""Tiny random encoders and classifiers, saved as transformers saves them."""

import json
import random
import string

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tiny

CONTEXT = 160
_SIZES = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=2, intermediate_size=80)
_AFTER_PADDING = _SIZES | dict(max_position_embeddings=CONTEXT + 2)
ENCODERS = {
    "bert": _SIZES,
    "roberta": _AFTER_PADDING | dict(type_vocab_size=1),
    "xlm-roberta": _AFTER_PADDING | dict(type_vocab_size=1),
    "mpnet": _AFTER_PADDING,
    "distilbert": dict(dim=48, n_layers=2, n_heads=2, hidden_dim=80),
    "modernbert": _SIZES | dict(local_attention=16, classifier_pooling="mean", norm_bias=True),
}


def tokenizer(has_types):
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    tokens = [*special, *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
    inner = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), special, strict=True))
    inputs = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=inputs, model_max_length=CONTEXT, **names
    )


def save_encoder(family, folder, **classifier):
    """With `num_labels`, it is a classifier."""
    common = dict(vocab_size=56, pad_token_id=1, max_position_embeddings=CONTEXT)
    common |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.AutoConfig.for_model(family, **common | ENCODERS[family] | classifier)
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModel
    tiny.randomised(kind.from_config(config)).save_pretrained(folder)
    tokenizer(has_types=family == "bert").save_pretrained(folder)
    return folder


def add_modules(folder, *modules):
    """Each is a class of sentence-transformers, and its config."""
    listed = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        (path := folder / f"{number}_{kind}").mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(config))
        kind = f"sentence_transformers.models.{kind}"
        listed.append({"name": str(number), "path": path.name, "type": kind})
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def texts(count, longest=CONTEXT - 2):
    """A letter is a token."""
    rng = random.Random(0)
    lengths = [longest, 1, *(rng.randint(1, longest) for _ in range(count - 2))]
    return ["".join(rng.choice("abcdxyz") + " " * (i % 5 == 4) for i in range(n)) for n in lengths]


def matrix(results):
    assert [result.error for result in results if result.error] == []
    return np.array([result.embedding for result in results])


@torch.inference_mode()
def reference(folder, inputs, classifies=False):
    """transformers' logits or hidden states in float64, for each of `inputs` alone."""
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    model = kind.from_pretrained(folder, dtype=torch.float64, experts_implementation="eager")
    found = [model(**{k: torch.tensor([v]) for k, v in one.items()}) for one in inputs]
    return [(one.logits if classifies else one.last_hidden_state)[0].numpy() for one in found]
