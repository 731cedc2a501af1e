"""TRL's side of `./run bench chats`, for torchrun: it trains on the tokens that a job has prepared."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from chats_data import RECIPE, read_samples


class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    """From the first step's start to the last one's end."""

    start = seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = self.start or time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start


@torch.no_grad()
def mean_loss(model: torch.nn.Module, samples: list[dict[str, list[int]]]) -> float:
    """Over all the tokens that are learnt. The trainer's own evaluation would weigh each batch by its rows."""
    model.eval()
    count = sum(label != -100 for sample in samples for label in sample["labels"][1:])
    rows = ({name: torch.tensor([values]) for name, values in sample.items()} for sample in samples)
    return sum(float(model(**row, num_items_in_batch=count, use_cache=False).loss) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prepared", type=Path, help="that folder of a job")
    parser.add_argument("out", type=Path, help="receives summary.json")
    parser.add_argument("sampling", choices=("random", "group_by_length"))
    arguments = parser.parse_args()

    transformers.set_seed(RECIPE["seed"])
    stopwatch = Stopwatch()
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(RECIPE["model"], dtype=torch.float32),
        trl.SFTConfig(
            output_dir=str(arguments.out),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            train_sampling_strategy=arguments.sampling,
            per_device_train_batch_size=RECIPE["batch_size"] // int(os.environ["WORLD_SIZE"]),
            num_train_epochs=RECIPE["epochs"],
            optim="adamw_torch_fused",
            learning_rate=RECIPE["lr"],
            weight_decay=RECIPE["weight_decay"],
            lr_scheduler_type=RECIPE["schedule"],
            warmup_steps=RECIPE["warmup"],
            max_grad_norm=RECIPE["clip"],
            seed=RECIPE["seed"],
            dataloader_pin_memory=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_list(read_samples(arguments.prepared / "train")),
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=RECIPE["lora.r"],
            lora_alpha=RECIPE["lora.alpha"],
            lora_dropout=RECIPE["lora.dropout"],
            target_modules=RECIPE["lora.targets"].split(","),
        ),
        callbacks=[stopwatch],
    )
    validation = read_samples(arguments.prepared / "validation")
    untrained = mean_loss(trainer.model, validation)
    trainer.train()
    if trainer.is_world_process_zero():
        summary = {"train_seconds": stopwatch.seconds, "steps": trainer.state.global_step, "untrained_loss": untrained}
        summary["validation_loss"] = mean_loss(trainer.model, validation)
        (arguments.out / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
