"""A seeded choice of a model and of the features to train it with, and the commands that do so."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from architectures import SAMPLES, VARIANTS, case_of, packed
from gpu_checks.prepared import without_python
from jobs import ON_NODES, launch, simulated_train

SHARDINGS = ["optimizer", "gradients", "parameters"]


@dataclass(frozen=True)
class Layout:
    """What may change at a resume."""

    nodes: str  # A letter for each rank.
    sharding: str
    flags: tuple

    @classmethod
    def draw(cls, chance):
        nodes = chance.choice(["a", "aa", "aa", "aaa", "ab", "aab", "abab"])
        switches = {"--no-shared-memory": 0.2, "--overlap-parameters": 0.2, "--recompute": 0.3}
        flags = [flag for flag, share in switches.items() if chance.random() < share]
        sharding = chance.choice(SHARDINGS)
        if sharding != "optimizer" and nodes == "abab" and chance.random() < 0.5:
            flags.append("--shard-within-node")
        if bucket_bytes := chance.choice([8 << 10, 64 << 10, None]):
            flags.append(f"--bucket-bytes={bucket_bytes}")
        return cls(nodes, sharding, tuple(flags))

    def __str__(self):
        return " ".join([f"nodes {self.nodes} --shard {self.sharding}", *self.flags])


@dataclass(frozen=True)
class Draw:
    architecture: Callable
    variant: str
    batch_size: int
    accumulation: int
    precision: str
    optimizer: str
    clip: float | None
    piece_size: int | None
    batch_norm: str | None
    channels_last: bool
    operators: str
    on_gpu: bool
    layouts: tuple  # A second one resumes after the first step.
    micro_batch_tokens: int | None

    adam_options: ClassVar = {"eps": 0.01}

    @classmethod
    def numbered(cls, seed, number):
        chance = random.Random(f"{seed} {number}")
        architecture = list(VARIANTS)[number % len(VARIANTS)]
        variant = chance.choice(VARIANTS[architecture])
        layouts = tuple(Layout.draw(chance) for _ in range(chance.choice([1, 1, 2])))
        # torch::optim does not go with sharding, and a refusal tests little, so it is mostly drawn without.
        is_sharded = any(layout.sharding != "optimizer" for layout in layouts)
        return cls(
            architecture,
            variant,
            batch_size=chance.choice([7, 11, 20]),  # The last batch has 3, 1 or 5 rows.
            accumulation=chance.choice([1, 1, 2]),
            precision=chance.choice(["fp32", "fp32", "fp32", "bf16", "bf16", "fp16"]),
            optimizer=chance.choices(["sgd", "adamw", "torch"], [1, 1, 0.05 if is_sharded else 1])[0],
            clip=chance.choice([None, 0.5]),
            piece_size=chance.choice([None, None, None, 2, 5]),
            batch_norm=chance.choice(["synchronized", "frozen"]) if variant == "batch" else None,
            channels_last=chance.random() < 0.7,
            operators=chance.choice(["auto", "auto", "avx2", "auto", "libtorch"]),
            on_gpu=chance.random() < 0.3,
            layouts=layouts,
            micro_batch_tokens=chance.choice([None, 20, 50]) if architecture is packed else None,
        )

    @property
    def case(self):
        return case_of(self.architecture, self.variant)

    @property
    def rate(self):
        return self.case.rate / (10 if self.optimizer == "adamw" else 1)

    @property
    def never_waits(self):
        """Whether the host must run ahead of a GPU after the first step.

        It waits to tell a rank without samples what a forward pass has changed.
        """
        has_idle_rank = SAMPLES % self.batch_size < len(self.layouts[-1].nodes)
        has_waiting_feature = self.precision == "fp16" or self.piece_size or self.optimizer == "torch"
        return self.architecture is packed and not has_waiting_feature and not has_idle_rank

    @property
    def steps(self):
        """For each step, the rows of each of its batches."""
        batches = [slice(first, first + self.batch_size) for first in range(0, SAMPLES, self.batch_size)]
        return [batches[first : first + self.accumulation] for first in range(0, len(batches), self.accumulation)]

    @property
    def flags(self):
        values = {
            "--batch-size": self.batch_size,
            "--accumulate": self.accumulation,
            "--precision": self.precision,
            "--optimizer": self.optimizer,
            "--clip": self.clip,
            "--exact": self.piece_size,
            "--micro-batch-tokens": self.micro_batch_tokens,
            "--batch-norm": self.batch_norm,
            "--device": "cuda" if self.on_gpu else None,
            "--cuda-tf32": "off" if self.on_gpu else None,
        }
        switches = {"--channels-last": self.channels_last, "--only-loss": self.architecture is packed}
        chosen = [flag for flag, is_on in switches.items() if is_on]
        return [f"{flag}={value}" for flag, value in values.items() if value is not None] + chosen

    def jobs(self, model, data, out):
        """Each as its command and its variables."""
        files = ["--model", model, "--data", data, "--out", out, "--no-predictions", "--timeout", 120]
        for place, layout in enumerate(self.layouts):
            ranks = len(layout.nodes)
            command = [*launch(ranks), ON_NODES, layout.nodes, "exported_job", *files, "--lr", self.rate]
            command += [*self.flags, "--shard", layout.sharding, *layout.flags]
            if len(self.layouts) > 1:
                command += ["--checkpoints", *(["--max-iters", self.accumulation] if place == 0 else [])]
            yield command, {"LOCKSTEP_OPERATORS": self.operators} | ({"SIMULATED_GPUS": ranks} if self.on_gpu else {})

    def __str__(self):
        model = f"{self.architecture.__name__} ({self.variant})"
        layouts = ", then ".join(map(str, self.layouts))
        return f"{model} {' '.join(self.flags)}, operators {self.operators}, {layouts}"


@dataclass(frozen=True)
class JobDraw(Draw):
    """The same through `lockstep train`, which is killed if it has a second layout.

    Each step takes all the samples, so that a job's shuffling does not matter.
    """

    micro_batch_size: int | None
    step_count: int = 6

    adam_options: ClassVar = {"weight_decay": 0}

    @classmethod
    def numbered(cls, seed, number):
        chance = random.Random(f"job {seed} {number}")
        drawn = vars(Draw.numbered(f"job {seed}", number))
        # A job's loss scale starts so high that float16 would skip most of these few steps. With its usual epsilon,
        # AdamW makes a whole step of a gradient that is only bfloat16's noise, and the judge allows for no such thing.
        precision, optimizer = chance.choice([("fp32", "sgd"), ("fp32", "adamw"), ("bf16", "sgd")])
        own = {"precision": precision, "optimizer": optimizer}
        layouts = tuple(Layout.draw(chance) for _ in range(chance.choice([1, 2, 2])))
        return cls(**drawn | own | {"layouts": layouts}, micro_batch_size=chance.choice([None, None, 4, 13]))

    @property
    def rate(self):
        return self.case.rate / (200 if self.optimizer == "adamw" else 1)

    @property
    def steps(self):
        return [[slice(0, SAMPLES)]] * self.step_count

    def keys(self, layout):
        values = {
            "optimizer": self.optimizer,
            "precision": self.precision,
            "clip": self.clip,
            "exact": self.piece_size,
            "micro_batch_size": self.micro_batch_size,
            "batch_norm": self.batch_norm,
            "device": "cuda" if self.on_gpu else None,
            "ranks": len(layout.nodes),
            "shard": layout.sharding,
            "recompute": "true" if "--recompute" in layout.flags else None,
        }
        return [f"{key}={value}" for key, value in values.items() if value is not None]

    def jobs(self, task, out):
        """`task` has the keys that say what to train."""
        job = [*task, f"batch_size={SAMPLES}", f"max_steps={self.step_count}", f"lr={self.rate}", "weight_decay=0"]
        job += ["schedule=constant", "warmup=0", "checkpoint_every=1", "timeout=120"]
        for layout in self.layouts:
            gpus = {"SIMULATED_GPUS": len(layout.nodes)} if self.on_gpu else {}
            program = simulated_train() if self.on_gpu else ["lockstep", "train"]
            variables = gpus | (without_python(out) if self.architecture is packed else {})
            yield [*program, *job, *self.keys(layout)], {"LOCKSTEP_OPERATORS": self.operators} | variables

    def __str__(self):
        jobs = ", killed, then ".join(" ".join(self.keys(layout)) for layout in self.layouts)
        return f"lockstep train of {self.architecture.__name__} ({self.variant}), operators {self.operators}, {jobs}"
