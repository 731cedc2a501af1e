"""The task text-classification: labelled texts in tables, and a model of transformers."""

import math
from pathlib import Path
from typing import Any

from .errors import JobError
from .text_inputs import read_to_predict
from .text_splits import read_splits, read_to_score
from .text_tables import TextTables

# Attention costs the square of the length, so a longer one must be asked for.
_LONGEST_BY_DEFAULT = 512

# A small table gets more epochs, since a new head needs about so many steps.
_FEWEST_STEPS = 200


def prepare(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`request` has the job's keys."""
    splits = read_splits(request)

    # These take seconds to import, so the data is checked first.
    from .text_models import TextModel
    from .tokens import describe_losses, tokenize

    model = TextModel(request, splits.classes)
    least, most = model.tokenizer.num_special_tokens_to_add() + 2, model.most_tokens()
    max_length = request.get("max_length", min(most, _LONGEST_BY_DEFAULT))
    if not least <= max_length <= most:
        limit = f"at most {most}" if max_length > most else f"at least {least}"
        raise JobError(f"max_length is {max_length}, and the model {request['model']!r} takes {limit} tokens")
    train, validation = (tokenize(model.tokenizer, texts, max_length) for texts in (splits.train, splits.validation))
    if "max_length" not in request:
        max_length = min(max_length, 64 * math.ceil(max(train.lengths + validation.lengths) / 64))
    train.save(folder / "train.safetensors", splits.classes)
    validation.save(folder / "validation.safetensors", splits.classes)

    notes = describe_losses(model.tokenizer, [train, validation], max_length)
    if not train.cut and not validation.cut:
        notes.append(f"No text is cut: max_length is {max_length} tokens.")
    is_padded_fully = not model.ignores_padding(train, max_length)
    if is_padded_fully:
        notes.append(
            "Every text is padded to max_length, since the model does not ignore padding by an attention_mask."
        )
    model.save(folder, train, max_length, is_padded_fully)

    batch_size = 16 if len(splits.train) < 10_000 else 32
    epochs = math.ceil(_FEWEST_STEPS / math.ceil(len(splits.train) / batch_size))
    defaults = {
        "lr": model.usual_rate(),
        "head_lr": model.usual_rate(),
        "weight_decay": 0.01,
        "clip": 1.0,
        "batch_size": batch_size,
        "epochs": min(max(epochs, 3 if model.is_pretrained else 10), 20),
    }
    if "max_length" not in request:  # Texts that are cut to a given one do not show the default.
        defaults["max_length"] = max_length
    if splits.usual_share:
        defaults["validation"] = splits.usual_share
    return {
        "classes": splits.classes,
        "defaults": defaults,
        "head": model.head,
        "pretrained": model.is_pretrained,
        "notes": splits.notes + notes,
        "padding": {
            "token": model.tokenizer.pad_token_id,
            "least": max_length if is_padded_fully else 2,  # Export takes a size of 1 for a special case.
            "most": max_length,
            "has_mask": model.takes_mask(),
        },
    }


def read(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Tokenizes `sources` for a finished run. `request` also has its `job`, `classes` and `tokenizer`."""
    reader, classes, is_labelled = TextTables(request["job"]), request["classes"], request["is_labelled"]
    if is_labelled:
        texts = [text for source in request["sources"] for text in read_to_score(reader, Path(source), classes)]
    else:
        texts = read_to_predict(reader, request["sources"], classes)

    from .tokens import describe_losses, load_tokenizer, tokenize

    tokenizer = load_tokenizer(request["tokenizer"])
    tokens = tokenize(tokenizer, texts, tokenizer.model_max_length)
    tokens.save(folder / "texts.safetensors", classes if is_labelled else None)
    return {"notes": reader.notes + describe_losses(tokenizer, [tokens], tokenizer.model_max_length)}
