"""A few of the draws of `./run combinations`, and that its judge can tell a wrong result."""

import dataclasses

import pytest

from architectures import packed, recurrent
from combinations import try_draw, try_job_draw
from draws import Draw, JobDraw, Layout
from reference import assert_follows_eager, train

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize("number", range(12))
def test_a_draw_follows_eager_pytorch_or_is_refused_by_name(folder, number):
    try_draw(Draw.numbered(0, number), folder)


@pytest.mark.parametrize("number", [0, 1, 2, 3, 6])
def test_so_does_a_draw_of_a_jobs_keys(folder, number):
    try_job_draw(JobDraw.numbered(0, number), folder)


def test_packed_chats_train_a_lora_on_gpus_that_the_host_never_waits_for(folder):
    choices = {"variant": "lora", "precision": "fp32", "optimizer": "adamw", "piece_size": None, "on_gpu": True}
    layouts = (Layout("aa", "optimizer", ()),)
    draw = dataclasses.replace(Draw.numbered(0, 6), **choices, layouts=layouts, batch_size=7, micro_batch_tokens=50)
    assert draw.architecture is packed
    assert draw.never_waits
    assert try_draw(draw, folder) is None


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_lstm_trains_in_a_type_that_onednn_lacks(folder, monkeypatch, precision):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    choices = {"architecture": recurrent, "variant": "LSTM", "precision": precision, "on_gpu": False}
    draw = dataclasses.replace(Draw.numbered(0, 25), **choices)
    assert try_draw(draw, folder) is None


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_judge_notices_batches_that_are_cut_elsewhere(precision):
    draw = dataclasses.replace(Draw.numbered(0, 2), precision=precision, batch_size=20, accumulation=1)
    assert_follows_eager(draw, train(draw, precision))
    with pytest.raises(AssertionError, match="from float64's"):
        assert_follows_eager(draw, train(dataclasses.replace(draw, batch_size=19), precision))
