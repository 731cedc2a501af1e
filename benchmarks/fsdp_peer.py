"""One rank of FSDP2 on Gloo, as PyTorch's tutorial has it: built on the meta device, and saved with its DCP."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from peer import Stopwatch, run_plain_loop, sliced_batches, tune_gloos_socket_thread
from workloads import Gpt, text_windows

CONTEXT = 16


def sharded_model() -> Gpt:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.device("meta"):
        model = Gpt(layers=12, heads=12, width=768, context=CONTEXT)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        values = parameter.detach().to_local()  # type: ignore[attr-defined]
        values.normal_(0, 0.02) if parameter.dim() > 1 else values.fill_(name.endswith("weight"))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--text", "--pipes", "--checkpoints"):
        parser.add_argument(flag, type=Path)
    for flag in ("--warm-up", "--turns", "--steps", "--batch-size"):
        parser.add_argument(flag, type=int, required=True)
    parser.set_defaults(device="cpu")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    tune_gloos_socket_thread()
    model = sharded_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    stopwatch = Stopwatch(arguments)

    def whole_state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if arguments.checkpoints and arguments.checkpoints.exists():
        load(state := whole_state(), checkpoint_id=arguments.checkpoints)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])  # type: ignore[arg-type]

    def save_if_asked() -> None:
        if arguments.checkpoints:
            save(whole_state(), checkpoint_id=arguments.checkpoints)

    def step(batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        cross_entropy(model(batch[0]), batch[1].flatten()).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.end_step(save_if_asked)

    batches = sliced_batches(*text_windows(arguments.text, "train", CONTEXT), arguments.batch_size)
    run_plain_loop(step, batches, stopwatch.total_steps)
    stopwatch.report()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
