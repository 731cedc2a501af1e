"""Turns a failure of torch.export into the model's line and the usual way out."""

import contextlib
import io
import logging
import re
import traceback
from collections.abc import Callable, Iterator

from .errors import ExportError, innermost_line, summary_of

# The first whose pattern is in the error, or in the lines that led to it, applies.
_WAYS_OUT = {
    r"ctc_loss|labels\.max\(\)": "Export it without labels, and compute the loss in C++ with at::ctc_loss",
    r"\b(grad|backward|vjp|jacrev)\(|_engine_run_backward": (
        "A graph cannot hold a backward pass. Return what is differentiated, and call torch::autograd::grad in C++"
    ),
    r"_compute_mask_indices|_mask_hidden_states": (
        "SpecAugment draws its masks with NumPy. Load the model with apply_spec_augment=False and layerdrop=0, and "
        "mask in the dataset"
    ),
    r"(?i)layerdrop|skip_the_layer|to_drop": "LayerDrop skips layers at random. Load the model with layerdrop=0",
    r"frozen matrix of 16 bits": "in_float32 takes such weights to be constant. Convert that module with float()",
    r"assignment to \.data": "Give the tensor its final shape and type before the export",
    r"Constraints violated|ConstraintViolation": (
        "The model works for only some sizes. Take that dimension out of `dynamic`, or give torch.export's "
        "dynamic_shapes, and compute with x.shape[i] where it has len(x), int() or a loop over a size"
    ),
    r"data-dependent|DataDependent|DynamicOutputShape": (
        "Python cannot branch on a tensor's values in a graph. Use torch.where or torch.cond, and masks in place of "
        "selections"
    ),
    r"\.numpy\(\)|data pointer": "Only PyTorch's operators are traced. Write it with those, or move it to the dataset",
    r"pytree|serialized_type_name": "Take and return only tensors, in tuples, lists and dicts",
}
_OTHERWISE = "Write that part with PyTorch's operators on tensors, or leave it out of the exported module"


@contextlib.contextmanager
def explaining(failure: str, find_line: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """Raises ExportError for any other error. PyTorch's own is its `__context__`.

    `find_line` is for an error that is raised after the model has returned.
    """
    earlier_level = logging.root.manager.disable
    # Before it raises, PyTorch logs tracebacks and prints the whole graph so far.
    logging.disable(logging.ERROR)
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            yield
        except Exception as error:
            raise ExportError(_explain(failure, error, find_line)) from None
        finally:
            logging.disable(earlier_level)


def _explain(failure: str, error: Exception, find_line: Callable[[], str | None]) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    line = innermost_line(frames) or find_line()
    evidence = " ".join([summary_of(error), line or "", *(frame.f_code.co_name for frame, _ in frames)])
    way_out = next((advice for pattern, advice in _WAYS_OUT.items() if re.search(pattern, evidence)), _OTHERWISE)
    return f"{failure}{f' at {line}' if line else ''}. {way_out}. PyTorch says: {summary_of(error)}"
