"""Safetensors files, on a machine that has neither that package nor NumPy."""

import json
from pathlib import Path

import torch

Tensors = dict[str, torch.Tensor]

TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I64": torch.int64}


def bytes_of(tensor: torch.Tensor) -> bytearray:
    contents = bytearray(tensor.nbytes)
    torch.frombuffer(contents, dtype=tensor.dtype).copy_(tensor.flatten())
    return contents


def save_tensors(tensors: Tensors, path: Path) -> None:
    names = {dtype: name for name, dtype in TYPES.items()}
    entries, start = {}, 0
    for name, tensor in tensors.items():
        end = start + tensor.nbytes
        entries[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # So that the tensors can be mapped.
    path.write_bytes(b"".join([len(header).to_bytes(8, "little"), header, *map(bytes_of, tensors.values())]))


def load_tensors(path: Path) -> Tensors:
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = bytearray(file.read())
    return {
        name: torch.frombuffer(data[slice(*entry["data_offsets"])], dtype=TYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in entries.items()
        if name != "__metadata__"
    }
