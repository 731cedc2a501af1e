"""Runs exported_job, and does in eager PyTorch what that does."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves_with_path, tree_map_only

from jobs import launch, run


def by_path(tree):
    """The tensors and numbers of a pytree, under Lockstep's dotted names."""

    def name(key):
        return str(next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)))

    return {
        ".".join(map(name, path)): leaf if torch.is_tensor(leaf) else torch.tensor(leaf, dtype=NUMBERS[type(leaf)])
        for path, leaf in tree_leaves_with_path(tree)
        if torch.is_tensor(leaf) or type(leaf) in NUMBERS
    }


NUMBERS = {int: torch.int64, float: torch.float64, bool: torch.bool}


def save_stock(model, path, args=(), kwargs=None, decomposed=False, **options):
    program = torch.export.export(copy.deepcopy(model), args, kwargs, **options)
    torch.export.save(program.run_decompositions({}) if decomposed else program, path)
    return path


def start(path, inputs, *flags, ranks=None, variables=None, prefix=()):
    folder = path.parent
    save_file({name: each.contiguous().clone() for name, each in by_path(inputs).items()}, folder / "data.safetensors")
    command = ["exported_job", "--model", path, "--data", folder / "data.safetensors", "--out", folder, *flags]
    return run([*prefix, *(launch(ranks) if ranks else []), *command], variables)


def results(path, inputs, *flags, **options):
    job = start(path, inputs, *flags, **options)
    assert job.status == 0, job.output
    return load_file(path.parent / "results.safetensors")


def eager_call(model, inputs, autocast=False):
    """`inputs` is a tuple or a dict of arguments."""
    model, inputs = copy.deepcopy(model), tree_map_only(torch.Tensor, torch.clone, inputs)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        returned = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    outputs = {name: torch.view_as_real(it) if it.is_complex() else it for name, it in by_path(returned).items()}
    terms = [(it.flatten() * torch.arange(it.numel()).cos()).sum() for it in outputs.values() if it.requires_grad]
    if terms:
        sum(terms).backward()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    groups = {
        "output": outputs,
        "gradient": {name: each.grad for name, each in parameters.items() if each.grad is not None},
        "buffer": {name: each for name, each in model.state_dict().items() if name not in parameters},
        "input": by_path(inputs),
    }
    return {f"{kind}.{name}": each.detach() for kind, group in groups.items() for name, each in group.items()}


def assert_same_call(path, model, inputs, *flags, tolerance=1e-5, **options):
    expected = eager_call(model, inputs, autocast="bf16" in flags)
    actual = results(path, inputs, *flags, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
