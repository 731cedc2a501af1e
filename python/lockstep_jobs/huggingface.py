"""Classifiers from transformers: a pretrained model with a head for the job's classes, and its folder."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from .errors import JobError
from .heads import start_head
from .hub import loading
from .labels import rows_for

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def classifier(auto_class: Any, source: str, classes: Sequence[str]) -> tuple[Any, list[str]]:
    """The model in float32, and the names of the parameters that are new or that score the classes.

    `source` is a name on the Hub or a folder. Its last layer is kept only if that was trained for the same classes.
    """
    with loading(source):
        if Path(source).exists() and not Path(source, "config.json").is_file():
            raise JobError(f"the model {source!r} must be a folder with a config.json, such as a run's model/")
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) not in auto_class._model_mapping:
            raise JobError(
                f"the model {source!r} does not suit this task: transformers has no {auto_class.__name__} for its "
                f"kind, {config.model_type!r}"
            )
        refuse_quantized(config, source)
        rows = rows_for(classes, [name for _, name in sorted((config.id2label or {}).items())])
        name_classes(config, classes)
        model, report = auto_class.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
        )
        scoring = _scoring_parameters(auto_class, model)

    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _check_backbone(model, new - scoring, source)
    start_head(map(model.get_parameter, sorted(scoring - new)), rows)
    return model, [name for name, _ in model.named_parameters() if name in new or name in scoring]


def refuse_quantized(config: Any, source: str) -> None:
    if any(getattr(config, name, None) for name in ("quantization_config", "quantization")):  # The second is MLX's.
        raise JobError(f"the model {source!r} is quantized, and cannot be trained. Name the one it was made from")


def name_classes(config: Any, classes: Sequence[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: label for label, name in enumerate(classes)}
    config.problem_type = "single_label_classification"


def _scoring_parameters(auto_class: Any, model: Any) -> set[str]:
    """Those whose shape depends on the number of classes."""
    config = copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        other = auto_class.from_config(config, trust_remote_code=False)
    return {name for name, weight in model.named_parameters() if weight.shape != other.get_parameter(name).shape}


def _check_backbone(model: Any, new: set[str], source: str) -> None:
    """transformers fills whatever a checkpoint lacks with random numbers."""
    backbone = {id(weight) for weight in model.base_model.parameters()} if model.base_model is not model else set()
    for name, weight in model.named_parameters():
        if name in new and id(weight) in backbone and weight.squeeze().dim() > 1 and "pooler" not in name:
            raise JobError(f"the weights of the model {source!r} do not fit its config.json: they lack {name!r}")


def save_template(model: Any, folder: Path) -> None:
    """Writes what `from_pretrained` needs beside a model.safetensors of the model's `state_dict`."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
