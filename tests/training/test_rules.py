"""Each rule against something that shares no code with it."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import nnassay
from nnassay.training import RULES, Step, credits_of
from nnassay.training._networks import NETWORKS
from nnassay.training._rule import unit_rms
from nnassay.training._rules import EquilibriumPropagation, _weights

CLASSES = 3


def case(kind="mlp", examples=5, seed=0):
    """A network whose blocks do something, in float64, and a batch for it."""
    torch.manual_seed(seed)
    network = NETWORKS[kind]((2, 4, 4), CLASSES, 3, 8).double()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network, torch.randn(examples, 2, 4, 4).double(), torch.randint(CLASSES, (examples,))


def prepared(rule, step):
    rule = RULES[rule]() if isinstance(rule, str) else rule
    rule.prepare(step)
    return rule.to(step.error.dtype)


def true_gradients(network, x, y):
    states = [network[0](x)]
    for block in network[1:-1]:
        states.append(block(states[-1]))
    loss = F.cross_entropy(network[-1](states[-1]), y, reduction="sum")
    return torch.autograd.grad(loss, states)


def cosines(first, second):
    return [F.cosine_similarity(a, b).mean().item() for a, b in zip(first, second, strict=True)]


@pytest.mark.parametrize("kind", NETWORKS)
def test_bp_gives_each_parameter_its_true_gradient(kind):
    network, x, y = case(kind)
    expected = torch.autograd.grad(F.cross_entropy(network(x), y), list(network.parameters()))
    step = Step(network, x, y)
    step.assign(credits_of(prepared("bp", step), step))
    torch.testing.assert_close([p.grad for p in network.parameters()], list(expected))


@pytest.mark.parametrize("kind", NETWORKS)
def test_fa_with_the_true_transposes_is_bp(kind):
    network, x, y = case(kind)
    step = Step(network, x, y)
    rule = prepared("fa", step)
    assert not torch.allclose(rule.credit(step)[0], true_gradients(network, x, y)[0])
    for feedback, weight in zip(rule.feedback, _weights(step), strict=True):
        feedback.copy_(weight.detach())
    torch.testing.assert_close(rule.credit(step), list(true_gradients(network, x, y)))


@pytest.mark.parametrize("kind", NETWORKS)
def test_fa_is_a_network_whose_values_use_the_weights_and_whose_slopes_use_the_feedback(kind):
    network, x, y = case(kind)
    before = copy.deepcopy(network)
    step = Step(network, x, y)
    rule = prepared("fa", step)
    credits = rule.credit(step)
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)

    layers = [m for m in before[1:].modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    for layer, feedback in zip(layers, rule.feedback, strict=True):

        def reroute(layer, args, output, feedback=feedback):
            linear = isinstance(layer, nn.Linear)
            slope = F.linear(*args, feedback) if linear else F.conv2d(*args, feedback, padding=1)
            return output.detach() + slope - slope.detach()

        layer.register_forward_hook(reroute)
    torch.testing.assert_close(credits, list(true_gradients(before, x, y)))


def test_ep_tends_to_bp_in_proportion_to_beta():
    network, x, y = case()
    step, expected = Step(network, x, y), torch.stack(true_gradients(network, x, y))
    errors = []
    for beta in (1e-1, 1e-2, 1e-3):
        credits = EquilibriumPropagation(beta=beta, steps=400, rate=0.25).credit(step)
        errors.append(((torch.stack(credits) - expected).norm() / expected.norm()).item())
    assert errors[2] < 0.01
    assert errors[0] > 5 * errors[1] > 25 * errors[2]


def test_the_displacement_of_ep_is_that_of_a_descent_written_with_matrices():
    torch.manual_seed(0)
    blocks, head = [Mix(4, 4, bias=False) for _ in range(2)], nn.Linear(4, CLASSES, bias=False)
    network = nn.Sequential(nn.Identity(), *blocks, head).double()
    x, y = torch.randn(5, 4).double(), torch.randint(CLASSES, (5,))
    first, second = (torch.eye(4) + block.weight.detach() for block in blocks)
    free = [x, x @ first.T, x @ first.T @ second.T]
    h = free
    for _ in range(20):
        low, high = h[1] - h[0] @ first.T, h[2] - h[1] @ second.T
        nudge = (head(h[2]).softmax(1) - F.one_hot(y, CLASSES)) @ head.weight
        slopes = [-low @ first, low - high @ second, high + 0.5 * nudge]
        h = [state - 0.1 * slope for state, slope in zip(h, slopes, strict=True)]
    expected = [-(nudged - state) / 0.5 for nudged, state in zip(h, free, strict=True)]
    torch.testing.assert_close(
        credits_of(RULES["ep-displacement"](), Step(network, x, y)), expected
    )


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_dfa_is_its_formula_written_as_a_loop(penalty):
    network, x, y = case()
    plain = copy.deepcopy(network)
    step = Step(network, x, y)
    rule = prepared("dfa", step)
    step.assign(credits_of(rule, step), penalty)

    for example, label in zip(x[:, None], y[:, None], strict=True):
        error = plain(example).detach().softmax(1)[0] - F.one_hot(label[0], CLASSES)
        state = example
        for at, (layer, b) in enumerate(zip(plain[:-1], rule.feedback.split(8, 1), strict=True)):
            credit = b.T @ error
            credit = credit / credit.square().mean().sqrt()
            following = layer(state)
            branch = following - state if at else following
            loss = branch[0] @ credit + (penalty * branch.square().sum() if at else 0)
            (loss / len(y)).backward()
            state = following.detach()
        (F.cross_entropy(plain[-1](state), label) / len(y)).backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (network, plain)))


class Mix(nn.Linear):
    def forward(self, state):
        return state + super().forward(state)


def bridge_after_learning(name, blocks, steps):
    """The cosines of its credit with the gradient, before and after it learns a fixed network."""
    network = nn.Sequential(nn.Identity(), *blocks, nn.Linear(4, CLASSES)).requires_grad_(False)

    def batch():
        x, y = torch.randn(64, 4), torch.randint(CLASSES, (64,))
        return Step(network, x, y), true_gradients(network, x.clone().requires_grad_(), y)

    step, gradients = batch()
    rule = prepared(name, step)
    before = cosines(rule.credit(step), gradients)
    optimizer = torch.optim.Adam(
        [p for p in rule.parameters() if p.requires_grad], 5e-3, fused=True
    )
    for _ in range(steps):
        optimizer.zero_grad()
        rule.loss(Step(network, torch.randn(64, 4), torch.randint(CLASSES, (64,)))).backward()
        optimizer.step()
    return before, cosines(rule.credit(step), gradients)


def test_the_state_bridge_learns_the_gradient_of_linear_blocks():
    torch.manual_seed(0)
    before, after = bridge_after_learning("state-bridge", [Mix(4, 4), Mix(4, 4)], 200)
    assert min(before) < 0.3 and min(after) > 0.9, after


def test_the_credit_bridge_learns_the_gradient_of_idle_blocks():
    torch.manual_seed(0)
    before, after = bridge_after_learning("credit-bridge", [nn.Identity(), nn.Identity()], 500)
    assert min(before) < 0.3 and min(after) > 0.9, after


def test_the_credit_bridge_is_dfa_for_the_first_fifth():
    network, x, y = case()
    early, late = (Step(network, x, y, progress) for progress in (0.19, 0.2))
    rule = prepared("credit-bridge-raw", early)
    direct = early.error @ rule.warm_up.feedback
    torch.testing.assert_close(torch.cat(rule.credit(early), dim=1), direct)
    assert not torch.allclose(torch.cat(rule.credit(late), dim=1), direct)


@pytest.mark.parametrize("name", ["state-bridge-raw", "credit-bridge-raw"])
def test_a_bridge_reads_a_feature_map_as_it_reads_the_same_tokens(name):
    torch.manual_seed(0)
    x, y, head = torch.randn(5, 8, 2, 3), torch.randint(CLASSES, (5,)), nn.Linear(8, CLASSES)
    credits = []
    for states, axes in ((x, (2, 3)), (x.flatten(2).mT, 1)):
        pooled = nn.Sequential(nn.Identity(), head)
        pooled[0].forward = lambda state, axes=axes: state.mean(axes)
        step = Step(nn.Sequential(nn.Identity(), nn.Tanh(), pooled), states, y)
        torch.manual_seed(1)
        credits.append(prepared(name, step).credit(step)[0])
    torch.testing.assert_close(credits[0].flatten(2).mT, credits[1])


@settings(max_examples=20)
@given(st.integers(-35, 35), st.integers(0, 100))
def test_normalizing_keeps_the_direction_at_any_size(power, seed):
    signal = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(seed))
    signal[0] = 0
    expected = signal / signal.square().mean(dim=(1, 2), keepdim=True).sqrt()
    torch.testing.assert_close(unit_rms(signal * 10.0**power), expected.nan_to_num())


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda step: step.states[1:], "returned 3 credits. Return a list of 4"),
        (lambda step: None, "returned NoneType"),
        (lambda step: [step.error] * 4, r"returned \(5, 3\) as the credit for state 0"),
    ],
)
def test_a_wrong_credit_is_named(returned, message):
    class MyRule(nnassay.Rule):
        credit = staticmethod(returned)

    with pytest.raises(nnassay.InputError, match=f"The rule my-rule {message}"):
        credits_of(MyRule(), Step(*case()))


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("name", ["ep", "ep-displacement"])
@pytest.mark.parametrize("steps", [2, 20])
def test_ep_descends_its_whole_energy_at_every_step(kind, name, steps):
    network, x, y = case(kind)
    step, rule = Step(network, x, y), RULES[name]()
    rule.steps = steps

    def errors(states):
        predicted = [step.states[0], *(f(h) for f, h in zip(step.blocks, states, strict=False))]
        return torch.stack([h - p for h, p in zip(states, predicted, strict=True)])

    states = free = torch.stack(step.states)
    for _ in range(steps):
        states = states.detach().requires_grad_()
        energy = errors(states)[0 if name == "ep" else 1 :].square().sum() / 2
        loss = F.cross_entropy(step.head(states[-1]), y, reduction="sum")
        states = states - 0.1 * torch.autograd.grad(energy + 0.5 * loss, states)[0]
    expected = -(errors(states) if name == "ep" else states - free) / 0.5
    torch.testing.assert_close(torch.stack(rule.credit(step)), expected)
