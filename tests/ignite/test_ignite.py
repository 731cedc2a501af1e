"""Seeded random cases, answered both by Lockstep and by Ignite, or by PyTorch where Ignite has nothing of the kind."""

import functools
import itertools
import json
import operator
import random

import numpy
import pytest
import torch
from ignite import handlers, metrics
from ignite.engine import Engine, Events
from ignite.metrics.metric import BatchFiltered, BatchWise
from ignite.metrics.regression import R2Score
from torch.optim import lr_scheduler

from jobs import launch, succeed


@pytest.fixture
def compare(tmp_path):
    """Checks that every rank's answer to each case is the reference's. Without tolerances it must be equal."""

    def check(topic, cases, reference, ranks=1, **tolerances):
        (tmp_path / "cases.json").write_text(json.dumps(cases))
        succeed([*launch(ranks), "differential", "--topic", topic, "--folder", tmp_path])
        answers = [json.loads((tmp_path / f"answers-{rank}.json").read_text()) for rank in range(ranks)]
        assert all(each == answers[0] for each in answers)
        for case, answer in zip(cases, answers[0], strict=True):
            expected = reference(case)
            assert expected not in ([], None), case
            if tolerances:
                numpy.testing.assert_allclose(answer, expected, **tolerances, err_msg=str(case)[:500], strict=True)
            else:
                assert answer == expected, case

    return check


def seeded(count, make):
    return [make(random.Random(seed)) for seed in range(count)]


def idle_engine():
    return Engine(lambda _engine, batch: batch)


# Events

LOOP_EVENTS = {
    "EpochStarted": Events.EPOCH_STARTED,
    "GetBatchStarted": Events.GET_BATCH_STARTED,
    "GetBatchCompleted": Events.GET_BATCH_COMPLETED,
    "IterationStarted": Events.ITERATION_STARTED,
    "IterationCompleted": Events.ITERATION_COMPLETED,
    "EpochCompleted": Events.EPOCH_COMPLETED,
}
EVENTS = LOOP_EVENTS | {
    "Started": Events.STARTED,
    "Completed": Events.COMPLETED,
    "DataExhausted": Events.DATALOADER_STOP_ITERATION,
    "Terminate": Events.TERMINATE,
    "TerminateSingleEpoch": Events.TERMINATE_SINGLE_EPOCH,
    "Interrupt": Events.INTERRUPT,
}


def random_trigger(rng):
    after = rng.randint(1, 6)
    parts = {"every": rng.randint(1, 4), "after": after, "before": after + rng.randint(2, 15)}
    bounds = {name: parts[name] for name in rng.sample(sorted(parts), rng.randint(1, 3))}
    once = {"once": rng.sample(range(1, 12), rng.randint(1, 3))}
    return {"event": rng.choice(list(LOOP_EVENTS))} | (once if rng.random() < 0.25 else bounds)


def random_run(rng):
    # Stops come from the events after which Ignite acts on them at the same point, and never two at once.
    stops = [
        {"event": "IterationCompleted", "once": [at], "call": rng.choice(["terminate", "terminate_epoch", "interrupt"])}
        for at in rng.sample(range(1, 20), rng.randint(0, 2))
    ]
    if rng.random() < 0.3:
        event = rng.choice(["EpochStarted", "EpochCompleted"])
        stops.append({"event": event, "once": [rng.randint(1, 3)], "call": rng.choice(["terminate", "interrupt"])})
    filtered = {f"filtered {number}": [random_trigger(rng) for _ in range(rng.randint(1, 3))] for number in range(3)}
    return {
        "batches": rng.randint(1, 7),
        "sized": rng.random() < 0.6,
        "epoch_length": rng.choice([None, rng.randint(1, 9)]),
        "handlers": {name: [{"event": name}] for name in EVENTS} | filtered,
        "stops": stops,
    } | rng.choice([{"max_epochs": rng.randint(1, 4)}, {"max_iters": rng.randint(1, 25)}])


def ignite_event(trigger):
    filters = {name: trigger[name] for name in ("every", "once", "after", "before") if name in trigger}
    return EVENTS[trigger["event"]](**filters) if filters else EVENTS[trigger["event"]]


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def ignite_trace(case):
    trace = []
    engine = Engine(lambda _engine, batch: trace.append(["step", batch]))

    def note(name):
        return lambda *_, **__: trace.append([name, engine.state.epoch, engine.state.iteration])

    for name, triggers in sorted(case["handlers"].items()):
        engine.add_event_handler(functools.reduce(operator.or_, map(ignite_event, triggers)), note(name))
    for stop in case["stops"]:
        engine.add_event_handler(ignite_event(stop), lambda _, call: getattr(engine, call)(), stop["call"])
    data = range(case["batches"]) if case["sized"] else Unsized(range(case["batches"]))
    engine.run(data, **{name: case.get(name) for name in ("max_epochs", "max_iters", "epoch_length")})
    while trace[-1][0] == "Interrupt":
        engine.run(data)
    return trace


def ends_short_in_ignite(case):
    """Ignite turns max_iters into epochs when it learns their length, so a cut epoch's iterations are never made up."""
    learns_length = not case["sized"] and case["epoch_length"] is None
    return learns_length and "max_iters" in case and any(stop["call"] == "terminate_epoch" for stop in case["stops"])


def test_event_traces(compare):
    compare("events", [case for case in seeded(500, random_run) if not ends_short_in_ignite(case)], ignite_trace)


# Schedulers

STEPS = 60
EXACT = {"rtol": 1e-10, "atol": 1e-14}


def optimizer_with(rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates])


def rates_of(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def random_cycles(rng):
    kind = rng.choice(["linear_cyclical", "sawtooth", "cosine_cyclical"])
    return {
        "kind": kind,
        "start": rng.random(),
        "end": rng.random(),
        "steps": rng.randint(2, 14),
        "steps_factor": rng.choice([1, 1.2, 1.5, 2]),
        "start_factor": rng.choice([1, rng.uniform(0.5, 1.2)]),
        "end_factor": rng.choice([1, rng.uniform(0.5, 1.2)]),
        "warm_up_steps": 0 if kind == "linear_cyclical" else rng.choice([0, rng.randint(1, 5)]),
    }


def random_piecewise(rng):
    steps = sorted(rng.choices(range(0, STEPS, 3), k=rng.randint(1, 6)))
    return {"kind": "piecewise_linear", "points": [[step, rng.random()] for step in steps]}


def random_simple(rng):
    return rng.choice([random_cycles, random_piecewise])(rng)


def random_concatenation(rng):
    durations = [rng.randint(1, 20) for _ in range(rng.randint(1, 3))]
    return {"kind": "concatenated", "durations": durations, "parts": [random_simple(rng) for _ in [*durations, 0]]}


def random_warm_up(rng):
    return {"kind": "warm_up", "steps": rng.randint(1, 12), "start": rng.random() / 10, "then": random_simple(rng)}


def random_ignite_schedules(rng):
    groups = rng.randint(2, 3)
    schedules = rng.choice([[random_simple], [random_concatenation], [random_warm_up], [random_simple] * groups])
    rates = [0.1] * (1 if schedules == [random_warm_up] else groups)
    return {"steps": STEPS, "rates": rates, "schedules": [make(rng) for make in schedules]}


def ignite_scheduler(optimizer, given, group=None):
    if given["kind"] == "concatenated":
        parts = [ignite_scheduler(optimizer, part) for part in given["parts"]]
        return handlers.ConcatScheduler(parts, given["durations"])
    if given["kind"] == "warm_up":
        then = ignite_scheduler(optimizer, given["then"])
        return handlers.create_lr_scheduler_with_warmup(then, given["start"], given["steps"] + 1, then.get_param())
    if given["kind"] == "piecewise_linear":
        return handlers.PiecewiseLinear(optimizer, "lr", list(map(tuple, given["points"])), param_group_index=group)
    kind = {
        "linear_cyclical": handlers.LinearCyclicalScheduler,
        "sawtooth": functools.partial(handlers.LinearCyclicalScheduler, monotonic=True),
        "cosine_cyclical": handlers.CosineAnnealingScheduler,
    }[given["kind"]]
    names = ["start", "end", "steps", "steps_factor", "start_factor", "end_factor", "warm_up_steps"]
    return kind(optimizer, "lr", *(given[name] for name in names), param_group_index=group)


def ignite_rates(case):
    optimizer = optimizer_with(case["rates"])
    if len(case["schedules"]) == 1:
        scheduler = ignite_scheduler(optimizer, case["schedules"][0])
    else:
        parts = [ignite_scheduler(optimizer, given, group) for group, given in enumerate(case["schedules"])]
        scheduler = handlers.ParamGroupScheduler(parts)
    return [scheduler(None) or rates_of(optimizer) for _ in range(case["steps"])]


def test_schedules_that_ignite_has(compare):
    compare("schedules", seeded(300, random_ignite_schedules), ignite_rates, **EXACT)


def random_torch_schedule(rng):
    rates = [rng.random(), rng.random()]
    decay = {"start": 1, "factor": rng.uniform(0.1, 1.05)}
    peak = rng.uniform(0.01, 1)
    ends = rng.choice([{}, {"start": peak / 7, "end": peak / 7 / 30}])
    shape = {"rise": rng.uniform(0.05, 0.45), "linear": rng.random() < 0.5, "three_phase": rng.random() < 0.5}
    schedule = rng.choice(
        [
            {"kind": "exponential"} | decay,
            {"kind": "step", "period": rng.randint(1, 15)} | decay,
            {"kind": "multi_step", "milestones": rng.choices(range(0, STEPS, 4), k=rng.randint(0, 5))} | decay,
            {"kind": "linear", "start": rng.uniform(0.01, 1), "end": rng.random(), "steps": rng.randint(1, STEPS)},
            {"kind": "one_cycle", "peak": peak, "steps": STEPS} | ends | shape,
            {"kind": "warm_up_cosine", "peak": 1, "warm_up_steps": rng.randint(1, 20), "steps": STEPS, "end": 0},
        ]
    )
    return {"steps": STEPS, "rates": rates, "relative": schedule["kind"] != "one_cycle", "schedules": [schedule]}


def torch_scheduler(optimizer, given):
    match given["kind"]:
        case "exponential":
            return lr_scheduler.ExponentialLR(optimizer, given["factor"])
        case "step":
            return lr_scheduler.StepLR(optimizer, given["period"], given["factor"])
        case "multi_step":
            return lr_scheduler.MultiStepLR(optimizer, given["milestones"], given["factor"])
        case "linear":
            return lr_scheduler.LinearLR(optimizer, given["start"], given["end"], given["steps"])
        case "warm_up_cosine":
            warm_up = given["warm_up_steps"]
            rise = lr_scheduler.LambdaLR(optimizer, lambda step: step / warm_up)
            fall = lr_scheduler.CosineAnnealingLR(optimizer, given["steps"] - warm_up)
            return lr_scheduler.SequentialLR(optimizer, [rise, fall], [warm_up])
    divisors = {"div_factor": 7, "final_div_factor": 30} if "start" in given else {}
    return lr_scheduler.OneCycleLR(
        optimizer,
        [given["peak"] * rate / max(rates_of(optimizer)) for rate in rates_of(optimizer)],
        given["steps"],
        pct_start=given["rise"],
        anneal_strategy="linear" if given["linear"] else "cos",
        three_phase=given["three_phase"],
        **divisors,
    )


def torch_rates(case):
    optimizer = optimizer_with(case["rates"])
    scheduler = torch_scheduler(optimizer, case["schedules"][0])
    rates = []
    for _ in range(case["steps"]):
        rates.append(rates_of(optimizer))
        optimizer.step()
        scheduler.step()
    return rates


def test_schedules_that_only_pytorch_has(compare):
    compare("schedules", seeded(200, random_torch_schedule), torch_rates, **EXACT)


def random_scores(rng):
    walk = itertools.accumulate(rng.choice([0, rng.gauss(0, 0.03)]) for _ in range(STEPS))
    return {
        "steps": STEPS,
        "rates": [rng.random(), rng.random()],
        "scores": [2 + offset for offset in walk],
        "minimize": rng.random() < 0.5,
        "patience": rng.randint(1, 8),
        "margin": rng.choice([0, 0.005, 0.02]),
        "relative": rng.random() < 0.5,
        "cumulative": rng.random() < 0.5,
        "factor": rng.uniform(0.2, 0.9),
        "cooldown": rng.randint(0, 3),
        "least_rate": rng.choice([0, 0.2]),
        "decay": rng.uniform(0.5, 0.999),
    }


def judging(case):
    return {
        "patience": case["patience"],
        "mode": "min" if case["minimize"] else "max",
        "threshold": case["margin"],
        "threshold_mode": "rel" if case["relative"] else "abs",
    }


def torch_plateau(case):
    # Ignite's class wraps this one, but drops its least rate.
    optimizer = optimizer_with(case["rates"])
    scheduler = lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=case["factor"], cooldown=case["cooldown"], min_lr=case["least_rate"], eps=0, **judging(case)
    )
    return [scheduler.step(score) or rates_of(optimizer) for score in case["scores"]]


def test_reduce_on_plateau(compare):
    compare("plateau", seeded(100, random_scores), torch_plateau, **EXACT)


# Handlers


def ignite_stop(case):
    engine = idle_engine()
    stopping = handlers.EarlyStopping(
        score_function=lambda _: engine.state.output, trainer=engine, cumulative=case["cumulative"], **judging(case)
    )
    engine.add_event_handler(Events.ITERATION_COMPLETED, stopping)
    return [engine.run(case["scores"]).iteration, stopping.best_score]


def test_early_stopping(compare):
    compare("stopping", seeded(100, random_scores), ignite_stop)


def ignite_average(case):
    model = torch.nn.ParameterList([torch.zeros(1, dtype=torch.float64)])
    engine = Engine(lambda _engine, weight: model[0].data.fill_(weight))
    average = handlers.EMAHandler(model, momentum=1 - case["decay"])
    average.attach(engine)
    engine.run(case["scores"])
    return average.ema_model[0].item()


def test_weight_average(compare):
    compare("average", seeded(20, random_scores), ignite_average, **EXACT)


# Metrics

CLASSES = 4


def random_tensors(task, rows, extra):
    """A batch's predictions and targets."""
    labels, scores = (rows, *extra), (rows, CLASSES, *extra)
    match task:
        case "multiclass":
            return torch.randn(scores), torch.randint(CLASSES, labels)
        case "padded":
            targets = torch.randint(CLASSES, labels)
            targets[1:][torch.rand(labels)[1:] < 0.3] = -100
            return torch.randn(scores), targets
        case "binary" | "multilabel":
            return tuple(torch.randint(2, labels if task == "binary" else scores) for _ in range(2))
        case "ranked" | "ranked labels":
            targets = torch.randint(2, labels if task == "ranked" else scores)
            targets[0], targets[1] = 0, 1
            return (torch.randn(targets.shape) + targets).round(decimals=1), targets  # With ties.
    return torch.randn(labels) + 3, torch.randn(labels) + 3


def metric_kinds():
    """Each metric's task, its options, and whether Ignite takes further dimensions."""
    for task in ("multiclass", "binary", "multilabel"):
        multilabel = {"multilabel": task == "multilabel"}
        yield task, {"metric": "Accuracy"} | multilabel, True
        for average in (None, "none", "macro", "micro", "weighted", *(["samples"] if task == "multilabel" else [])):
            for metric in ("Precision", "Recall"):
                yield task, {"metric": metric, "average": average} | multilabel, True
        for average in [None] if task == "binary" else [None, "none"]:
            yield task, {"metric": "FBeta", "beta": 0.5 if average else 2, "average": average} | multilabel, True
        if task != "binary":
            yield task, {"metric": "ClassificationReport", "beta": 2} | multilabel, True
    for k in (1, 2, 3):
        yield "multiclass", {"metric": "TopKAccuracy", "k": k}, False
    for normalize in range(4):
        yield (
            "padded" if normalize < 3 else "multiclass",
            {"metric": "ConfusionMatrix", "normalize": normalize},
            normalize < 3,
        )
    for metric, average, without in itertools.product(("IoU", "Dice"), (None, "macro"), (None, 1)):
        yield "padded", {"metric": metric, "average": average, "without_class": without}, True
    for metric, task in itertools.product(("RocAuc", "AveragePrecision"), ("ranked", "ranked labels")):
        yield task, {"metric": metric}, False
    for metric in ("MeanAbsoluteError", "MeanSquaredError", "RootMeanSquaredError", "R2Score"):
        yield "regression", {"metric": metric}, metric != "R2Score"
    yield "padded", {"metric": "Perplexity"}, True
    for metric in ("Loss", "Average", "RunningAverage", "DerivedMetric"):
        yield "multiclass", {"metric": metric, "alpha": 0.7}, True


def metric_cases():
    rng = random.Random(0)
    torch.manual_seed(0)

    def batch(task, extra):
        rows = rng.randint(2, 9)
        tensors = zip(("predictions", "targets"), random_tensors(task, rows, extra), strict=True)
        return {"cuts": sorted(rng.choices(range(rows + 1), k=2))} | {
            name: {"shape": tensor.shape, "whole": tensor.dtype == torch.int64, "values": tensor.flatten().tolist()}
            for name, tensor in tensors
        }

    for task, options, takes_more in metric_kinds():
        usages = (
            ["default"] * 4 if options["metric"] == "RunningAverage" else ["default", "batch", "filtered", "running"]
        )
        for usage in usages:
            extra = rng.choice([(), (3,), (2, 2)]) if takes_more else ()
            yield options | {"usage": usage, "batches": [batch(task, extra) for _ in range(rng.randint(2, 4))]}


def report_table(report, targets):
    rows = [report[str(index)] for index in range(CLASSES)]
    return [[row["precision"], row["recall"], row["f2-score"], count] for row, count in zip(rows, targets, strict=True)]


class TargetCounts(metrics.VariableAccumulation):
    """The report's last column, which Ignite's lacks."""

    def __init__(self, multilabel):
        def count(output):
            marks = output[1].movedim(1, -1) if multilabel else torch.nn.functional.one_hot(output[1], CLASSES)
            return marks.reshape(-1, CLASSES).sum(0)

        super().__init__(operator.add, output_transform=count)

    def compute(self):
        return self.accumulator.tolist()


def ignite_metric(case):
    name, average, multilabel = case["metric"], case.get("average"), case.get("multilabel", False)
    match name:
        case "Accuracy":
            return metrics.Accuracy(is_multilabel=multilabel)
        case "Precision" | "Recall":
            averaging = {None: False, "none": None}.get(average, average)
            return getattr(metrics, name)(average=averaging, is_multilabel=multilabel)
        case "FBeta":
            parts = (kind(is_multilabel=multilabel) for kind in (metrics.Precision, metrics.Recall))
            return metrics.Fbeta(case["beta"], average is None, *parts)
        case "ClassificationReport":
            report = metrics.ClassificationReport(case["beta"], output_dict=True, is_multilabel=multilabel)
            return metrics.MetricsLambda(report_table, report, TargetCounts(multilabel))
        case "TopKAccuracy":
            return metrics.TopKCategoricalAccuracy(case["k"])
        case "ConfusionMatrix":
            return metrics.ConfusionMatrix(CLASSES, [None, "recall", "precision", "samples"][case["normalize"]])
        case "IoU" | "Dice":
            kind = metrics.IoU if name == "IoU" else metrics.DiceCoefficient
            values = kind(metrics.ConfusionMatrix(CLASSES), case["without_class"])
            return values.mean() if average else values
        case "Loss":
            return metrics.Loss(torch.nn.functional.cross_entropy)
        case "Average":
            return metrics.Average(operator.itemgetter(0))
        case "RunningAverage":
            return metrics.RunningAverage(metrics.Accuracy(), case["alpha"])
        case "DerivedMetric":
            return metrics.Recall() * 2 - metrics.Accuracy()
    return ({"RocAuc": metrics.ROC_AUC, "R2Score": R2Score}.get(name) or getattr(metrics, name))()


def ignite_values(case):
    def tensor(given):
        return torch.tensor(given["values"], dtype=torch.int64 if given["whole"] else None).view(given["shape"])

    usage = {
        "default": [],
        "batch": [BatchWise()],
        "filtered": [BatchFiltered(every=2)],
        "running": [metrics.MetricUsage(Events.STARTED, Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED)],
    }[case["usage"]]
    engine = idle_engine()
    ignite_metric(case).attach(engine, "value", *usage)
    values = []

    @engine.on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED)
    def collect():
        if "value" in engine.state.metrics:
            values.append(torch.as_tensor(engine.state.metrics.pop("value"), dtype=torch.float64).tolist())

    engine.run([(tensor(batch["predictions"]), tensor(batch["targets"])) for batch in case["batches"]], max_epochs=2)
    return values


@pytest.mark.parametrize("ranks", [1, 3])
def test_metrics(compare, ranks):
    # Ignite keeps some of its sums in float32.
    compare("metrics", list(metric_cases()), ignite_values, ranks, rtol=2e-5, atol=1e-9)
