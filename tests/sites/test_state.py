"""Hashes of weights, and devices that are not here, as mocks."""

import pytest
import torch
from torch import nn

from nnassay import InputError
from nnassay.runs._manifest import determinism_flags
from nnassay.sites import check_dtype, float64_device, placed, preserved, tensors_hash, weights_hash


@pytest.mark.parametrize("backend", [torch.cuda, torch.mps, torch.xpu])
def test_a_seed_leaks_to_no_accelerator_even_if_it_has_not_started(monkeypatch, backend):
    states = {0: "the user's", 1: "the user's too"}
    monkeypatch.setattr(backend, "device_count", lambda: 2)
    monkeypatch.setattr(backend, "get_rng_state", states.get)
    monkeypatch.setattr(backend, "set_rng_state", lambda state, at: states.update({at: state}))
    seeding = "manual_seed" if backend is torch.mps else "manual_seed_all"
    monkeypatch.setattr(backend, seeding, lambda seed: states.update({0: seed, 1: seed}))
    with preserved():
        torch.manual_seed(3)
        assert states == {0: 3, 1: 3}
    assert states == {0: "the user's", 1: "the user's too"}


def test_float64_work_leaves_mps_alone():
    places = [str(float64_device(each)) for each in ("mps", "mps:0", "cuda:1", "cpu")]
    assert places == ["cpu", "cpu", "cuda:1", "cpu"]
    check_dtype("mps", "float32")
    with pytest.raises(InputError, match="mps has no float64"):
        check_dtype("mps", "float64")


def test_the_flags_of_a_gpu_are_recorded(monkeypatch):
    assert "gpu" not in determinism_flags() or torch.cuda.is_available()
    with torch.autocast("cpu", torch.bfloat16):
        assert determinism_flags()["autocast"] == "torch.bfloat16"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a mock")
    before = determinism_flags()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    try:
        changed = dict(determinism_flags().items() - before.items())
    finally:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = False
    assert changed == {"matmul_precision": "tf32", "cudnn_benchmark": True}


@pytest.mark.filterwarnings("ignore")
def test_packed_and_sparse_weights_are_told_apart():
    def quantized(weight):
        model = nn.Sequential(nn.Linear(2, 2, bias=False))
        model[0].weight.data = weight
        return weights_hash(torch.ao.quantization.quantize_dynamic(model))

    for hashed in (quantized, lambda weight: tensors_hash({"w": weight.to_sparse()})):
        assert hashed(torch.eye(2)) == hashed(torch.eye(2)) != hashed(1 - torch.eye(2))


def test_tied_weights_and_buffers_stay_tied_in_a_copy_and_after_a_restore():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[1].weight, model[1].running_mean = model[0].weight, model[0].running_mean
    with preserved(model):
        model(torch.arange(6.0).reshape(3, 2))
    assert model[1].running_mean is model[0].running_mean and not model[0].running_mean.any()
    copy = placed(model, None, "float64")
    assert copy[1].weight is copy[0].weight is not model[0].weight
    assert copy[1].running_mean is copy[0].running_mean
    assert copy[1].running_mean.dtype == torch.float64
