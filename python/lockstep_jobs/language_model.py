"""The task language-model: chats or texts, and a causal model of transformers, with a LoRA or whole.

The libraries take seconds to import, so each function imports them only after it has checked what is cheap to check.
"""

import math
import re
import sys
from pathlib import Path
from typing import Any

from .chat_sources import check_data
from .errors import JobError

# A few samples get more epochs, since a model changes little in fewer steps.
_FEWEST_STEPS = 100


def prepare(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`request` has the job's keys."""
    _check_source(request)
    data = check_data(request)

    from .chat_encoder import Encoder
    from .chat_splits import write_splits
    from .language_preparation import Trainee, check_vocabulary, choose_length
    from .saved_models import BuiltModel, SavedModel

    saved = None if _is_function(request["model"]) else SavedModel(request["model"])
    encoder = Encoder.for_job(request, data)
    tokenizer = encoder.tokenizer
    source = saved or BuiltModel(request["model"], tokenizer)
    max_length, usual_length = choose_length(request, source.config)
    written = write_splits(request, data, encoder, max_length, folder)
    check_vocabulary(request, source.config, tokenizer, written.largest_token)

    print("Loading and exporting the model", file=sys.stderr, flush=True)
    trainee = Trainee(request, source, tokenizer, folder)
    is_packed = trainee.export(max_length, encoder.end_tokens)
    is_small = written.samples < 10_000
    defaults = {
        "weight_decay": 0.0,
        "clip": 1.0,
        "batch_size": 8 if is_small else 32,
        "epochs": min(max(math.ceil(_FEWEST_STEPS / math.ceil(written.samples / 8)), 3), 15) if is_small else 1,
        "max_length": usual_length,
    }
    return {
        "defaults": defaults | written.defaults | trainee.defaults,
        "notes": written.notes + trainee.notes,
        "pretrained": trainee.is_pretrained,
        "is_packed": is_packed,
        "padding_token": 0,  # No token that counts can see it, and a tokenizer's own may lie beyond the embedding.
        "result": trainee.result,
    }


def read(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Tokenizes `sources` for a finished run, whose folder of preparation is `prepared`."""
    from .chat_splits import write_to_score

    return {"notes": write_to_score(request["sources"], Path(request["prepared"]), folder)}


def generate(request: dict[str, Any], _folder: Path) -> dict[str, Any]:
    """Answers `sources` with the run's result, which is in the folder `model`."""
    from .chat_encoder import Encoder
    from .chat_prompts import read_prompts

    job, prepared = request["job"], Path(request["prepared"])
    encoder = Encoder.of_run(prepared)
    prompts = read_prompts(request["sources"], encoder)

    from .generation import Generator
    from .saved_models import SavedModel

    answers = Generator(job, SavedModel(request["model"]), encoder, prepared).answer(prompts)
    cut = sum(not answer.is_whole for answer in answers)
    limit = f"max_new_tokens, which is {job['max_new_tokens']}, or by the model's length"
    return {
        "rows": [{"input": each.shown, "prediction": to.text} for each, to in zip(prompts, answers, strict=True)],
        "notes": [f"{cut:,} of {len(answers):,} answers are cut by {limit}."] if cut else [],
    }


def merge(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fills `folder` with the whole model that the adapter in `model` makes."""
    from .merging import save_merged
    from .saved_models import SavedModel

    return {"notes": [save_merged(SavedModel(request["model"]), Path(request["prepared"]), folder)]}


def compare(request: dict[str, Any], _folder: Path) -> dict[str, Any]:
    """The report's answers, from before training and after it."""
    from .generation import compare_answers
    from .saved_models import SavedModel

    result = Path(request["model"])
    source = result / "adapter" if (result / "adapter").is_dir() else result
    return {"answers": compare_answers(request["job"], SavedModel(str(source)), Path(request["prepared"]))}


def _is_function(source: str) -> bool:
    return bool(re.search(r"\.py(:|$)", source))


def _check_source(job: dict[str, Any]) -> None:
    source = job["model"]
    if source.endswith((".pt2", ".gguf")):
        raise JobError(
            f"language-model exports its model itself, and takes no {Path(source).suffix} file. Set model to a name on "
            "the Hub, a folder or file.py:function"
        )
    if _is_function(source) and any(key.startswith("lora.") for key in job):
        raise JobError(
            f"a LoRA needs a saved model to name as its base, and {source!r} is a function. Write its model with "
            "save_pretrained, and set model to that folder"
        )
    if _is_function(source) and "tokenizer" not in job:
        raise JobError("a model from a function needs a tokenizer. Set tokenizer to a name on the Hub, or a folder")
