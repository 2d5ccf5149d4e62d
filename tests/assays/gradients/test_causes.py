"""Faults that are easy to miss or to misname get their true cause, or none."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import custom
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnassay

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def found(fn, *inputs):
    """Each tensor's cause if it is refuted, and else its verdict."""
    result = nnassay.check_gradients(fn, inputs)
    causes = result.evidence["cause"].fillna("")
    pairs = zip(result.findings, causes, strict=True)
    return {each.where["tensor"]: cause or str(each.verdict) for each, cause in pairs}


@pytest.mark.parametrize(
    "leaf",
    [
        lambda x: x.detach().requires_grad_(),
        lambda x: x.clone().detach().requires_grad_(),
        nn.Parameter,
    ],
)
def test_a_leaf_made_inside_cuts_the_input_off_and_is_not_checked_itself(leaf):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))

    def slope(x):
        x = leaf(x)
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().sum()

    healthy = dict.fromkeys(("0.weight", "0.bias", "2.weight"), "supported")
    assert found(slope, torch.randn(3, 2)) == {"inputs[0]": "detached path"} | healthy
    assert found(lambda x: x * leaf(x).sin(), torch.randn(3)) == {"inputs[0]": "detached path"}


def stft(wave):
    return torch.stft(wave, 8, window=torch.hann_window(8), return_complex=True)


@pytest.mark.parametrize(
    "magnitude",
    [
        lambda x: torch.view_as_real(stft(x)).square().sum(-1).sqrt(),
        lambda x: stft(x).abs() ** 0.3,
        lambda x: (lambda z: z.real**2 + z.imag**2)(torch.fft.rfft(x)).sqrt(),
        lambda x: (lambda z: z * z.conj())(torch.fft.fft(x)).sqrt(),
    ],
)
def test_the_spectrum_of_silence(magnitude):
    assert found(magnitude, torch.zeros(32)) == {"inputs[0]": "singular formula"}
    assert found(magnitude, torch.randn(32)) == {"inputs[0]": "supported"}


def ctc(log_probs):
    return F.ctc_loss(log_probs, torch.tensor([[2, 1]]), [5], [2])


def test_a_backward_that_assumes_something_of_its_input_is_wrong_and_not_singular():
    scores, matrix = torch.randn(5, 1, 3), torch.tensor([[2.0, 0.5], [0.5, 1]])
    assert found(ctc, scores.log_softmax(-1)) == {"inputs[0]": "wrong backward"}
    assert found(lambda x: ctc(x.log_softmax(-1)), scores) == {"inputs[0]": "supported"}
    assert found(torch.linalg.cholesky, matrix) == {"inputs[0]": "wrong backward"}
    assert found(lambda a: torch.linalg.cholesky((a + a.T) / 2), matrix)["inputs[0]"] == "supported"


def harmonics(r):
    x, y, z = (r / r.norm(dim=-1, keepdim=True)).unbind(-1)
    theta, phi = z.acos(), torch.atan2(y, x)
    return torch.stack([theta.sin() * phi.cos(), theta.sin() * phi.sin(), theta.cos()], -1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda r: harmonics(r)[:, 2],
        lambda r: harmonics(r) @ torch.tensor([0.0, 0, 1]),
        lambda r: harmonics(r).norm(dim=1),
        lambda r: r[:, :2].square().sum(-1).sqrt()[[0, 1]].cos().sum(),
    ],
)
def test_a_pole_is_not_called_a_mask(fn):
    assert found(fn, torch.tensor([[0, 0, 2.0], [1, 2, 3]])) == {"inputs[0]": "singular formula"}


@pytest.mark.parametrize(
    "outer", [torch.sinc, torch.norm, torch.std, lambda r: r ** (r.new_ones(1) + 1)]
)
def test_nor_is_the_guard_inside_one_of_torchs_own_derivatives(outer):
    assert found(lambda x: outer(x.square().sqrt()), torch.zeros(2)) == {
        "inputs[0]": "singular formula"
    }


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sqrt() * (x > 0),
        lambda x: torch.where(x > 0, x.sqrt() ** 3, 1),
        lambda x: x.sqrt() * (x > 0).float(),
        lambda x: x.sqrt()[x > 0],
        lambda x: x.log().masked_fill(x <= 0, 0),
        lambda x: x.log().clamp(min=-1),
    ],
)
def test_a_mask_still_is(fn):
    assert found(fn, torch.tensor([0.0, 4])) == {"inputs[0]": "NaN through a mask"}


def reentrant(fn, x):
    return checkpoint(fn, x, use_reentrant=True)


def test_a_reentrant_checkpoint_loses_the_gradient_only_above_a_frozen_input():
    net = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in "abc"})
    x, scale = torch.randn(2, 3), torch.ones(3, requires_grad=True)
    net.c.weight.grad = kept = torch.ones(3, 3)

    def model(x):
        h = net.b(reentrant(net.a, x))
        return reentrant(lambda h: F.dropout(net.c(h).tanh()) * scale, h)

    assert list(found(model, x).values()) == ["supported"] * 5
    assert list(found(lambda: model(x)).values()) == ["detached path", *["supported"] * 3]
    assert net.c.weight.grad is kept and kept.eq(1).all()
    assert net.b.weight.grad is None and scale.grad is None


def test_a_fault_after_a_reentrant_checkpoint_is_named_and_one_inside_is_not_guessed():
    layer, wrong, x = nn.Linear(3, 3, bias=False), custom(torch.sin, torch.sin), torch.randn(2, 3)
    assert set(found(lambda x: wrong(reentrant(layer, x)), x).values()) == {"wrong backward"}
    assert (
        found(lambda x: reentrant(lambda h: h * h.detach(), x), x)["inputs[0]"] == "cause unknown"
    )
    saturated = found(lambda x: reentrant(torch.tanh, x), torch.tensor([10.0]))
    assert saturated == {"inputs[0]": "saturation"}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_inputs_and_parameters(dtype):
    layer, z = nn.Linear(3, 2, dtype=dtype), torch.randn(4, 3, dtype=dtype)
    names = ["inputs[0]", "weight", "bias"]
    assert found(layer, z) == dict.fromkeys(names, "supported")
    assert found(lambda z: layer(z.conj()).abs().sum(), z) == dict.fromkeys(names, "supported")
    forgets_to_conjugate = custom(torch.sin, torch.cos)
    wrong = found(lambda z: forgets_to_conjugate(layer(z)), z)
    assert wrong == dict.fromkeys(names, "wrong backward")
    assert found(lambda z: z * z.detach(), z) == {"inputs[0]": "detached path"}
    assert found(lambda z: z.sqrt() ** 2, 0 * z[0]) == {"inputs[0]": "singular formula"}


def test_a_complex_gradient_that_rounding_spoils():
    rows = nnassay.check_gradients(lambda z: z.tanh().real, torch.tensor([10 + 0j])).evidence
    assert list(rows[["entry", "operation"]].iloc[0]) == ["at entry [0, 0]", "tanh"]
    assert rows["true"][0] == pytest.approx(4 * math.exp(-20), rel=1e-3)
    assert rows["cause"][0] == "saturation"


def test_a_private_part_of_torch_that_is_missing_is_said_in_one_line(monkeypatch):
    nnassay.check_gradients(torch.sin, torch.ones(1))
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(nnassay.InputError, match=r"^[^\n]*_current_autograd_node[^\n]*$"):
        nnassay.check_gradients(torch.sin, torch.ones(1))
