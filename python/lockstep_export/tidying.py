"""Leaves in a traced graph only what Lockstep runs or reads."""

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

_aten = torch.ops.aten


def tidy(program: ExportedProgram) -> ExportedProgram:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in list(module.graph.nodes):
                _tidy_node(node)
            module.recompile()
    return program


def _tidy_node(node: Node) -> None:
    if node.target is _aten.to.dtype and not node.users:  # The model has asked a widened weight for its type or size.
        node.graph.erase_node(node)
    # PyTorch runs its grouped product in float32, but traces it only in 16 bits. So transformers has a stand-in.
    elif str(node.target) == "transformers.grouped_mm_fallback.default":
        node.target = _aten._grouped_mm.default
    # These would be most of the graph's file. A message names only the innermost lines outside PyTorch.
    node.meta.pop("from_node", None)
    if node.stack_trace:
        places = [line for line in node.stack_trace.splitlines() if '", line ' in line and "/torch/" not in line]
        node.stack_trace = "\n".join(places[-1:])
