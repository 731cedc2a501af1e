"""The model's side of the task language-model, without ranks: loading, the LoRA, the trials, merging and generating."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import language_models
import lockstep_export
from language_files import save_tokenizer, write_chats, write_rows
from language_models import POSITIONS, make_model, save_model
from lockstep_jobs import generation, language_model, merging
from lockstep_jobs.errors import JobError
from lockstep_jobs.published_models import PublishedModel

END = 2
IDS = torch.tensor([[1, 40, 50, 60, END, 70, 80]])


@dataclass
class Run:
    job: dict
    facts: dict
    prepared: Path
    model: Path

    def call(self, function, folder="", sources=(), **keys):
        request = {"job": self.job | keys, "prepared": str(self.prepared), "model": str(self.model), "sources": sources}
        return function(request, Path(folder))

    def trained(self, size=0.1):
        """As the ranks would leave it."""
        file, generator = self.model / self.facts["result"]["file"], torch.Generator().manual_seed(0)
        first = load_file(self.prepared / "model" / file.name)
        save_file({name: it + size * torch.randn(it.shape, generator=generator) for name, it in first.items()}, file)
        return self


def prepared(folder, model, **keys):
    job = {"model": str(model), "data": str(write_chats(folder / "chats.jsonl", 30)), "max_new_tokens": 6}
    job |= {"device": "cpu"} | {key.replace("lora_", "lora."): value for key, value in keys.items()}
    (folder / "prepared").mkdir()
    facts = language_model.prepare(job, folder / "prepared")
    return Run(job, facts, folder / "prepared", shutil.copytree(folder / "prepared" / "model", folder / "model"))


@pytest.fixture
def prepare(tmp_path_factory, monkeypatch):
    """It saves the weights without a graph, since an export takes seconds."""

    def export(model, _example, path, **_):
        holder = torch.nn.Module()
        holder._modules, holder.forward = model._modules, lambda x: x + 1
        torch.export.save(torch.export.export(holder, (torch.ones(1),)), path)

    monkeypatch.setattr(lockstep_export, "export", export)
    return lambda model, **keys: prepared(tmp_path_factory.mktemp("run"), model, **keys)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(model, reference):
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, rtol=1e-4, atol=1e-4)


def test_the_exported_lora_is_the_model_in_float32_with_matrices_of_16_bits(tmp_path):
    """Gemma scales its embedding by a number that bfloat16 would round."""
    run = prepared(tmp_path, save_model(tmp_path / "base", "gemma"), lora_r=4).trained()
    program = torch.export.load(run.prepared / "model.pt2")
    names, trained = run.facts["result"]["names"], load_file(run.model / "adapter_model.safetensors")
    assert set(names.values()) == set(trained)
    assert len(names) == 2 * 7 * 2
    for name, weight in program.state_dict.items():
        assert weight.dtype == (torch.bfloat16 if weight.dim() == 2 and name not in names else torch.float32)
        weight.data = trained[names[name]] if name in names else weight.data

    samples = [torch.arange(10, 10 + length) for length in (POSITIONS, 3, 20)]
    ids, positions = torch.cat(samples)[None], torch.cat([each - 10 for each in samples])[None]
    logits = program.module(check_guards=False)(input_ids=ids, labels=ids, position_ids=positions).logits
    reference = adapted(run.model)
    torch.testing.assert_close(
        logits, torch.cat([reference(each[None]).logits for each in samples], 1), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("usual", [torch.bfloat16, torch.float16, torch.float32])
def test_no_weight_is_rounded_whatever_the_config_says(tmp_path, usual):
    model = make_model("qwen").to(usual)
    model.model.layers[0].mlp.up_proj.float().reset_parameters()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    loaded = PublishedModel(str(tmp_path)).load(keeps_16_bits=True)
    assert loaded.lm_head.weight.dtype == usual
    torch.testing.assert_close(loaded.float().state_dict(), model.float().state_dict(), rtol=0, atol=0)


OTHER_KINDS = {
    "convolutions": ("lfm2", language_models.KINDS["llama"][1] | {"layer_types": ["conv", "full_attention"]}),
    "written out": ("gemma2", language_models.KINDS["llama"][1]),
    "encoder": ("bert", {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}),
    "shared experts": (
        "qwen2_moe",
        language_models.KINDS["llama"][1]
        | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        | {"output_router_logits": True},
    ),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(language_models, "KINDS", language_models.KINDS | OTHER_KINDS)
    return lambda kind, **options: save_model(tmp_path / "base", kind, **options)


@pytest.mark.parametrize(
    ("kind", "is_packed"), [("gpt2", True), ("bloom", False), ("convolutions", False), ("written out", False)]
)
def test_samples_are_packed_only_where_that_suits_the_model(prepare, save, kind, is_packed):
    assert prepare(save(kind, initializer_range=0.02)).facts["is_packed"] == is_packed


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("gpt2", {"lora_r": 2}), ("shared experts", {"lora_r": 2}), ("llama", {"lora_targets": "v_proj, lm_head"})],
)
def test_a_merged_model_keeps_a_small_tuning(prepare, save, tmp_path, kind, keys):
    run = prepare(save(kind), **keys).trained(size=1e-3)
    (merged := tmp_path / "merged").mkdir()
    answers = run.call(language_model.compare)
    run.call(language_model.merge, merged)
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert_same_logits(model, adapted(merged / "adapter"))
    assert not torch.allclose(model(IDS).logits, whole(run.job["model"])(IDS).logits, atol=1e-3)
    assert model.generation_config.eos_token_id == [END, 0]
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template
    run.model = merged
    assert run.call(language_model.compare) == answers


def test_a_merge_that_loses_the_tuning_is_refused(prepare, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "merge", lambda model: model.merge_and_unload().bfloat16())
    with pytest.raises(JobError, match="the merged model is wrong"):
        prepare(llama, lora_r=2).trained(size=1e-3).call(language_model.merge, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "qwen"])
def test_an_end_of_turn_that_the_model_never_learnt_is_trained(prepare, save, tmp_path, kind):
    base = save(kind)
    assert all("lora_" in name for name in prepare(base, lora_r=2).facts["result"]["names"])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[END] = model.lm_head.weight.data[-1] * 1.01
    model.save_pretrained(base := shutil.copytree(base, tmp_path / "untrained"))

    run = prepare(base, lora_r=2).trained()
    assert any("the rows of <|im_start|> <|im_end|>" in note for note in run.facts["notes"])
    (merged := tmp_path / "merged").mkdir()
    run.call(language_model.merge, merged)
    changed = (whole(merged).lm_head.weight != model.lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == [1, END]


def greedy(model, tokenizer, prompt, count):
    ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]
    answer = []
    while len(answer) < count and len(ids + answer) != getattr(model.config, "n_positions", None):
        if (token := int(model(torch.tensor([ids + answer])).logits[0, -1].argmax())) in (0, END):
            break
        answer.append(token)
    return tokenizer.decode(answer).removeprefix(" ")


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_answers_are_those_of_each_prompt_alone(prepare, save, tmp_path, kind):
    base = save(kind)
    (base / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0, "eos_token_id": 0}')
    run = prepare(base, lora_r=4).trained()
    model, tokenizer = adapted(run.model), transformers.AutoTokenizer.from_pretrained(run.model)
    opening = len(
        tokenizer.apply_chat_template([{"role": "user", "content": "#"}], add_generation_prompt=True).input_ids
    )
    prompts = ["tell me now please friend sky?", "sun?", "#" * (POSITIONS - opening - 2), "so coal?"]
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": each} for each in prompts])
    rows = run.call(language_model.generate, sources=[str(file)])["rows"]
    assert rows == [{"input": each, "prediction": greedy(model, tokenizer, each, 6)} for each in prompts]


def test_generation_stops_at_the_end_of_a_turn(prepare, save):
    """A base model's own settings stop only at the end of a text."""
    run = prepare(save("gpt2"))
    model = whole(run.job["model"])
    model.transformer.ln_f.bias.data = 100 * model.lm_head.weight.data[END]
    save_file(
        {name: model.state_dict()[name] for name in run.facts["result"]["names"]}, run.model / "model.safetensors"
    )
    assert run.call(language_model.generate, sources=["sky?"]) == {
        "rows": [{"input": "sky?", "prediction": ""}],
        "notes": [],
    }
    answers = run.call(language_model.compare)["answers"]
    assert {(each["after"], each["before"][-1]) for each in answers} == {("", "…")}
    with pytest.raises(JobError, match="leaves no room for an answer in the model's 256"):
        run.call(language_model.generate, sources=["sky or sun " * 100])


def test_the_reports_answers_end_in_time_however_slow_the_model(prepare, llama, monkeypatch):
    run = prepare(llama, lora_r=2)
    monkeypatch.setattr(generation, "_REPORT_SECONDS", 0.01)
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(time.sleep(0.01))):
        assert {each["after"] for each in run.call(language_model.compare)["answers"]} == {"…"}
    assert len(calls) < 10


def test_a_job_goes_on_from_an_adapter(prepare, llama):
    first = prepare(llama, lora_r=4, lora_targets="q_proj,v_proj").trained()
    second = prepare(first.model, lora_r=4)
    assert_same_logits(adapted(second.model), adapted(first.model))
    assert second.facts["result"] == first.facts["result"]
    assert prepare(first.model, **second.facts["defaults"]).facts["result"] == first.facts["result"]

    third = prepare(first.model)
    weights = torch.export.load(third.prepared / "model.pt2").state_dict
    assert all(weight.requires_grad for weight in weights.values())
    save_file({name: weights[name] for name in third.facts["result"]["names"]}, third.model / "model.safetensors")
    assert_same_logits(whole(third.model), adapted(first.model))
    with pytest.raises(JobError, match=r"lora\.r is 8, but .* is an adapter with 4"):
        prepare(first.model, lora_r=8)


def test_a_base_that_has_changed_or_gone_is_told(prepare, save):
    run = prepare(base := save("llama"), lora_r=2)
    save("llama", initializer_range=0.1)
    with pytest.raises(JobError, match="has changed since the adapter"):
        run.call(language_model.generate, sources=["sky?"])
    shutil.rmtree(base)
    with pytest.raises(JobError, match="which is gone"):
        run.call(language_model.generate, sources=["sky?"])
    with pytest.raises(JobError, match="which is gone"):
        run.call(language_model.compare)


def test_a_function_may_build_the_model(prepare, tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text("import language_models\nbuild = lambda: language_models.make_model('llama')")
    run = prepare(f"{tmp_path}/own.py:build", tokenizer=str(tmp_path))
    assert not run.facts["pretrained"]
    assert run.facts["result"]["file"] == "model.safetensors"


def test_a_lora_refuses_the_tokenizer_of_another_model(prepare, llama, tmp_path):
    save_tokenizer(tmp_path)
    prepare(llama, lora_r=2, tokenizer=str(tmp_path))
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    plain = [token for token, number in vocabulary.items() if number > END]
    vocabulary |= dict(zip(plain, [vocabulary[token] for token in reversed(plain)], strict=True))
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(JobError, match="numbers its tokens otherwise"):
        prepare(llama, lora_r=2, tokenizer=str(tmp_path))


def quantized(save):
    return save("llama", quantization_config={"quant_method": "gptq", "bits": 4})


def classifier(save):
    folder = save("qwen")
    transformers.AutoModelForSequenceClassification.from_config(make_model("qwen").config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("make", "keys", "message"),
    [
        (lambda _: "model.pt2", {}, "takes no .pt2 file"),
        (lambda _: "own.py:build", {"lora_r": 2}, "a LoRA needs a saved model"),
        (quantized, {}, "is quantized"),
        (classifier, {}, "they lack 'lm_head.weight'"),
        (lambda save: save("encoder"), {}, "lets a token see those after it"),
        (lambda save: save("llama", vocab_size=200), {}, "knows only 200 tokens"),
        (lambda save: save("gpt2"), {"max_length": POSITIONS + 1}, "takes at most 256 tokens"),
        (lambda save: save("gpt2"), {"lora_targets": "c_fc,q_proj"}, "'q_proj', .* Those are c_attn,c_proj,c_fc,"),
        (lambda save: save("experts"), {"lora_targets": "down_proj"}, "Its experts are fused"),
    ],
)
def test_what_cannot_work_is_refused_by_name(prepare, save, make, keys, message):
    with pytest.raises(JobError, match=message):
        prepare(make(save), **keys)
