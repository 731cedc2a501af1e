"""Trains a draw in one process of eager PyTorch, and judges another result by that."""

import copy

import torch
from torch import nn

from architectures import two_terms
from real_models import loss_of

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
LOSS_SCALE = 256  # As exported_job's GradScaler starts.

# A result may be so many times as far from float64's as eager's own is, and beyond that this part of the way that
# training has moved it. A loss that is weighted wrongly is off by several hundredths of that way.
NOISE_FACTOR = 4
SLACK = {"fp32": 2e-4, "fp16": 4e-3, "bf16": 2e-2}


def step_loss(model, fields, batches, has_batch_norm):
    """That of all the step's rows at once. A batch norm sees one batch at a time, as it does under accumulation."""
    rows = slice(batches[0].start, batches[-1].stop)
    if not has_batch_norm:
        return loss_of(model, {name: each[rows] for name, each in fields.items()})
    logits = torch.cat([model(fields["input"][batch]) for batch in batches])
    return nn.functional.cross_entropy(logits, fields["labels"][rows])


def evaluate(model, fields, draw):
    """The loss of all samples. One of two terms has no single count, so there the batches count by their rows."""
    if draw.architecture is not two_terms:
        return loss_of(model, fields)
    batches = [{name: each[rows] for name, each in fields.items()} for step in draw.steps for rows in step]
    rows = sum(len(batch["labels"]) for batch in batches)
    return sum(loss_of(model, batch) * len(batch["labels"]) for batch in batches) / rows


def train(draw, precision):
    """The weights afterwards, and their loss on all the samples. `precision` may also be fp64."""
    case, real = draw.case, torch.float64 if precision == "fp64" else torch.float32
    model = copy.deepcopy(case.model).to(real).train(draw.batch_norm != "frozen")
    fields = {name: each.to(real) if each.is_floating_point() else each for name, each in case.fields.items()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if draw.optimizer == "adamw":
        optimizer = torch.optim.AdamW(trained, draw.rate, **draw.adam_options)
    else:
        optimizer = torch.optim.SGD(trained, draw.rate, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", LOSS_SCALE, enabled=precision == "fp16")
    for batches in draw.steps:
        optimizer.zero_grad()
        # oneDNN's recurrent layers have 16-bit kernels only for some processors.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            with torch.autocast("cpu", AUTOCAST.get(precision), enabled=precision in AUTOCAST):
                loss = step_loss(model, fields, batches, case.has_batch_norm)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if draw.clip:
            nn.utils.clip_grad_norm_(trained, draw.clip)
        scaler.step(optimizer)
        scaler.update()
    with torch.no_grad():
        return model.state_dict() | {"the loss": evaluate(model.eval(), fields, draw)}


def assert_follows_eager(draw, found):
    """`found` has the trained weights, and "the loss"."""
    truth, eager = train(draw, "fp64"), train(draw, draw.precision)
    assert found.keys() == truth.keys(), f"the weights' names differ in {found.keys() ^ truth.keys()}"
    start = draw.case.model.state_dict() | {"the loss": torch.zeros(())}

    def distance(weights, name):
        return float((weights[name].double() - truth[name].double()).norm())

    moved = {name: distance(start, name) for name in truth}
    # Some weights move only by rounding, as a key's bias does, so each is judged beside the typical one too.
    typical = torch.tensor([way for way in moved.values() if way > 0]).median().item()
    assert typical > 1e-4, "training has moved too little to tell"
    for name in truth:
        bound = NOISE_FACTOR * distance(eager, name) + SLACK[draw.precision] * max(moved[name], typical)
        is_frozen = moved[name] == distance(eager, name) == 0
        assert distance(found, name) <= (0 if is_frozen else bound), (
            f"{name} is {distance(found, name):.3g} from float64's, where eager is {distance(eager, name):.3g} "
            f"and training has moved it by {moved[name]:.3g}"
        )
