"""What the reader makes of files that are damaged, foreign or edited, and what `lockstep inspect` says of them."""

import json
import os
import subprocess
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor

from exported import results, save_stock, start
from jobs import assert_one_error, run

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
INPUTS = (torch.ones(4, 3),)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)

    def forward(self, x):
        return {"logits": self.second(self.first(x).relu())}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = save_stock(Model(), tmp_path_factory.mktemp("stock") / "model.pt2", INPUTS, dynamic_shapes=({0: Dim.AUTO},))
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write(path, records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in records.items():
            archive.writestr(f"model/{name}", contents)
    return path


def edited(records, name, edit):
    contents = json.loads(records[name])
    edit(contents)
    return records | {name: json.dumps(contents)}


def nodes(program):
    return program["graph_module"]["graph"]["nodes"]


def assert_refused(path, *fragments):
    job = start(path, INPUTS)
    assert_one_error(job, "cannot load the model", path.name)
    inspected = run(["lockstep", "inspect", path])
    assert inspected.status == 1
    for fragment in fragments:
        assert fragment in job.output
        assert fragment in inspected.output


def test_inspect_lists_inputs_outputs_and_sizes(records, tmp_path):
    job = run(["lockstep", "inspect", write(tmp_path / "a model", records)])
    lines = [" ".join(line.split()) for line in job.output.splitlines()]
    assert job.status == 0
    assert {"input x float32[dynamic, 3]", "output logits float32[dynamic, 3]"} < set(lines)
    assert {"trainable parameters 2 12 0.0", "frozen parameters 1 3 0.0"} < set(lines)
    assert "can run all 3 nodes" in job.output


def test_each_operator_that_cannot_run_is_named(records, tmp_path):
    targets = ["torch.ops.aten.later.default", "torch.ops.mine.\x1b[2J.default", "os.system"]

    def rename(program):
        for node, target in zip(nodes(program), targets, strict=True):
            node["target"] = target

    path = write(tmp_path / "model.pt2", edited(records, GRAPH, rename))
    assert_refused(
        path, "'aten.later.default' is not in this LibTorch", "Link the C++ library", "'os.system'", "(first"
    )
    assert "\x1b" not in run(["lockstep", "inspect", path]).output


def test_a_graph_may_not_touch_files(records, tmp_path):
    def read_file(program):
        filename = {"name": "filename", "arg": {"as_string": str(tmp_path / "made")}}
        others = [{"name": "shared", "arg": {"as_bool": True}}, {"name": "size", "arg": {"as_int": 3}}]
        nodes(program)[1] |= {"target": "torch.ops.aten.from_file.default", "inputs": [filename, *others]}

    assert_refused(write(tmp_path / "model.pt2", edited(records, GRAPH, read_file)), "'aten.from_file.default' touches")
    assert not (tmp_path / "made").exists()


def first_weight(config):
    return config["config"]["first.weight"]


EDITS = {
    "schema 9.0": (GRAPH, lambda it: it.update(schema_version={"major": 9, "minor": 0})),
    "schema 8.21": (GRAPH, lambda it: it.update(schema_version={"major": 8, "minor": 21})),
    "used before it is computed": (GRAPH, lambda it: nodes(it).reverse()),
    "is defined twice": (GRAPH, lambda it: nodes(it).append(nodes(it)[0])),
    "its argument 'weight'": (GRAPH, lambda it: nodes(it)[0]["inputs"][1].update(arg={"as_string": "x"})),
    "its argument 'colour'": (GRAPH, lambda it: nodes(it)[0]["inputs"][1].update(name="colour")),
    "the kind 'as_later'": (GRAPH, lambda it: nodes(it)[0]["inputs"][1].update(arg={"as_later": 1})),
    "custom class": (GRAPH, lambda it: nodes(it)[0]["inputs"][1].update(arg={"as_custom_obj": {"name": "o"}})),
    "only in Python": (GRAPH, lambda it: nodes(it)[0].update(target="torch.ops.higher_order.flex_attention")),
    "key 'outputs' not found": (GRAPH, lambda it: nodes(it)[0].pop("outputs")),
    "'first.weight' is pickled": (WEIGHTS, lambda it: first_weight(it).update(use_pickle=True)),
    "no values for 'first.weight'": (WEIGHTS, lambda it: it["config"].pop("first.weight")),
    "'data/weights/../x' is missing": (WEIGHTS, lambda it: first_weight(it).update(path_name="../x")),
    "unknown type 99": (WEIGHTS, lambda it: first_weight(it)["tensor_meta"].update(dtype=99)),
    "stored as float32[1, 3]": (WEIGHTS, lambda it: first_weight(it)["tensor_meta"]["sizes"][0].update(as_int=1)),
    "more than the 36 bytes": (WEIGHTS, lambda it: first_weight(it)["tensor_meta"]["sizes"][0].update(as_int=2**40)),
    "not a count": (WEIGHTS, lambda it: first_weight(it)["tensor_meta"]["storage_offset"].update(as_int=-1)),
}


@pytest.mark.parametrize("fragment", EDITS)
def test_an_unsound_program_is_refused_by_name(records, tmp_path, fragment):
    assert_refused(write(tmp_path / "model.pt2", edited(records, *EDITS[fragment])), fragment)


def test_damage_is_found(tmp_path):
    path = save_stock(Model(), tmp_path / "model.pt2", INPUTS)
    whole = path.read_bytes()
    place = whole.index(Model().first.weight.detach().numpy().tobytes())
    path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    assert_refused(path, "'data/weights/weight_0' does not match its checksum")
    for length in (0, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        assert_refused(path, "cut short")


def test_other_kinds_of_file_are_told_apart(records, tmp_path):
    path = tmp_path / "model.pt2"
    torch.save(Model().state_dict(), path)
    assert_refused(path, "torch.save or TorchScript")
    assert_refused(write(path, records | {"archive_version": "1"}), "newer version '1'")
    assert_refused(write(path, {name: each for name, each in records.items() if name != GRAPH}), "holds no graph")
    assert_refused(write(path, records, zipfile.ZIP_DEFLATED), "compressed")
    with torch.device("meta"):
        save_stock(Model(), path, (torch.ones(4, 3),))
    assert_refused(path, "without weights")


def test_a_tensor_subclass_is_refused_as_a_pickle(tmp_path):
    model = Model()
    model.register_buffer("pair", TwoTensor(torch.ones(1), torch.ones(1)))
    assert_refused(save_stock(model, tmp_path / "model.pt2", INPUTS), "'pair' is pickled")


@pytest.mark.parametrize("record", [".data/version", GRAPH, "data/weights/weight_0"])
def test_a_record_that_unpacks_to_much_takes_no_memory(records, tmp_path, record):
    def peak_mebibytes(path):
        process = subprocess.Popen(["lockstep", "inspect", path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode, usage.ru_maxrss / 1024

    path = write(tmp_path / "model.pt2", {name: each for name, each in records.items() if name != record})
    packing = zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1)
    with packing, packing.open(f"model/{record}", "w") as bomb:
        for _ in range(600):
            bomb.write(bytes(1 << 20))
    status, peak = peak_mebibytes(path)
    assert status == 1
    assert peak < peak_mebibytes(write(path, records))[1] + 100


def test_past_the_limit_of_a_graph_it_is_refused(records, tmp_path):
    assert_refused(write(tmp_path / "model.pt2", records | {GRAPH: bytes((64 << 20) + 1)}), "past the limit")
    assert_refused(write(tmp_path / "model.pt2", records | {GRAPH: "[" * 100_000}), "nests deeper")


def test_the_kinds_of_argument_that_only_other_writers_use(records, tmp_path):
    def use_them(program):
        first, relu, _ = nodes(program)
        first["inputs"][2]["arg"] = {"as_optional_tensor": first["inputs"][2]["arg"]}
        arguments = {
            "x": relu["inputs"][0]["arg"],
            **{name: {"as_tensors": []} for name in ("groups", "floats")},
            "integers": {"as_int_lists": [[1]]},
            "words": {"as_strings": ["abc", "d"]},
            "switches": {"as_sym_bools": [{"as_bool": True}, {"as_bool": False}]},
        }
        mixed, terms = {"as_tensor": {"name": "mixed"}}, dict.fromkeys(("scale", "shift"), arguments["x"])
        factors = {"as_sym_floats": [{"as_float": 0.5}, {"as_float": 2.0}]}
        weighing = {"x": mixed, "terms": {"as_string_to_argument": terms}, "factors": factors}
        nodes(program)[1:2] = [
            relu
            | {"target": f"torch.ops.lockstep_test.{name}.default", "outputs": outputs}
            | {"inputs": [{"name": key, "arg": value} for key, value in given.items()]}
            for name, given, outputs in (("mix", arguments, [mixed]), ("weigh", weighing, relu["outputs"]))
        ]

    model = Model()
    hidden = model.first(*INPUTS)
    found = results(write(tmp_path / "model.pt2", edited(records, GRAPH, use_them)), INPUTS)
    torch.testing.assert_close(found["output.logits"], model.second((hidden + 3) * hidden * 0.5 + hidden * 2))


def test_a_condition_that_cannot_be_checked_is_refused(records, tmp_path):
    path = write(tmp_path / "model.pt2", edited(records, GRAPH, lambda it: it.update(guards_code=["is_prime(L['x'])"])))
    assert_refused(path, "is_prime(L['x']), which Lockstep cannot check", "export those sizes as fixed")


def test_loading_does_not_pay_for_the_whole_graph_at_each_activation(records, tmp_path):
    """Their product would take minutes, and their sum takes seconds."""

    def grow(program):
        relu = nodes(program)[1]
        source = relu["inputs"][0]["arg"]

        def node(target, name, **inputs):
            arguments = [{"name": key, "arg": value} for key, value in inputs.items()]
            return {"target": f"torch.ops.aten.{target}", "inputs": arguments, "outputs": name, "metadata": {}}

        def tensor(name):
            return {"as_tensor": {"name": name}}

        added = [node("unbind.int", [{"as_tensors": [{"name": f"u{n}"} for n in range(300_000)]}], self=source)]
        for n in range(1000):
            added.append(node("sigmoid.default", [tensor(f"s{n}")], self=source))
            added.append(node("mul.Tensor", [tensor(f"m{n}")], self=source, other=tensor(f"s{n}")))
        nodes(program)[1:1] = added

    path = write(tmp_path / "model.pt2", edited(records, GRAPH, grow))
    job = run(["sh", "-c", 'ulimit -t 30 && exec "$@"', "sh", "lockstep", "inspect", path])
    assert "activations (1000)" in job.output
