"""Writes a PyTorch model as a file that Lockstep trains, and converts weights from torch.save to safetensors.

import lockstep_export
lockstep_export.export(model, (images,), "model.pt2")

python -m lockstep_export convert weights.pth weights.safetensors
"""

from .conversion import convert
from .errors import ExportError
from .exporting import export
from .widening import in_float32

__all__ = ["ExportError", "convert", "export", "in_float32"]
