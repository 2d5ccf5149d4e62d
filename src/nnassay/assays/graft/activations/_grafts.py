"""What each arm does to a batch. To add a null: an arm, and its step in `NULLS`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import ActivationsConfig, Applicable
from nnassay.assays.graft.activations._fit import trained
from nnassay.assays.graft.activations._pair import DONOR, Fitted, Pair, PairedStates
from nnassay.evidence import Arm
from nnassay.experiments.engine import Trial
from nnassay.maps import normal, random_rotation, with_norm_of
from nnassay.models import TappedModel
from nnassay.runs import Artifact
from nnassay.sites import Site, capture, edit, find_module

Step = Callable[[PairedStates], Tensor]
"""What an arm adds to the recipient's state, before the strength α scales it."""

Outcome = Callable[[PairedStates], Any]
"""The output that an arm is scored on."""


@dataclass(frozen=True)
class Outcomes:
    """Gives each trial's outcome, from what was fitted.

    Attributes:
        fitted: By each donor's role.
        adapters: The trained modules, if the job has any.
    """

    pair: Pair
    applicable: Applicable
    fitted: Mapping[str, Fitted]
    adapters: Artifact | None

    def __call__(self, trial: Trial) -> Outcome:
        arm, config, fitted = trial.arm, self.pair.config, self.fitted[DONOR]
        strength = trial.setting.get("strength", config.strength)
        rank = trial.setting.get("rank", self.applicable.rank)

        def stepping(step: Step) -> Outcome:
            return lambda states: states.after(step(states), strength)

        for treatment in arms.TREATMENTS:
            named = (treatment, arms.from_unrelated(treatment))
            if donor := dict(zip(named, self.pair.donors, strict=False)).get(arm):
                if treatment in arms.WEIGHTS:
                    weights = borrowed(treatment, donor, self.pair.recipient, config)
                    return lambda states: self.pair.recipient.output(states.batch.inputs, weights)
                if treatment == arms.ADAPTER:
                    return self._adapted(arm, strength)
                return stepping(_treatment(treatment, self.fitted[donor.role], donor.role, rank))
        if arm in NULLS:
            return stepping(NULLS[arm](fitted, rank, trial.seed))
        if path := {arms.from_layer(each): each for each in self.applicable.layers}.get(arm):
            return stepping(lambda states: fitted.mapped(states.layers[path]) - states.own)
        return self._control(trial)

    def _control(self, trial: Trial) -> Outcome:
        arm, pair = trial.arm, self.pair
        if arm == arms.BASELINE:
            return lambda states: states.recipient.output
        if arm == arms.DONOR:
            return lambda states: states.taught
        if arm in (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED):
            return self._adapted(arm, strength=1)
        if arm == arms.PROBE:
            probe = self._trained(arm)
            return lambda states: probe(states.of[DONOR], states.real, states.batch.labels)
        if arm == arms.SKIPPING:
            return self._skipping
        centre = self.fitted[DONOR].part("donor_mean")
        turn = (
            random_rotation(trial.seed, len(centre), len(centre))
            if arm == arms.SHAM_RESCUE
            else None
        )

        def rescued(states: PairedStates) -> Any:
            state = states.of[DONOR]
            if turn is not None:
                state = centre + (state - centre) @ turn.to(state)
            with ablated(pair), ExitStack() as stack:
                if arm != arms.ABLATED:
                    stack.enter_context(pair.donor.holding(pair.donor.tap, state))
                return pair.donor.output(states.batch.inputs)

        return rescued

    def _trained(self, arm: Arm) -> Callable[..., Tensor]:
        assert self.adapters is not None
        return trained(arm, self.pair, self.fitted[DONOR], self.adapters)

    def _adapted(self, arm: Arm, strength: float) -> Outcome:
        adapter = self._trained(arm)
        return lambda states: states.after(adapter(states.own), strength)

    def _skipping(self, states: PairedStates) -> Any:
        config = self.pair.config
        state = states.own.lerp(states.mapped(self.fitted[DONOR]), config.strength)
        return skipping(self.pair.recipient, config.skip, states.batch.inputs, state)


def _treatment(arm: Arm, fitted: Fitted, role: str, rank: int) -> Step:
    """For the arms that need no training."""
    if arm == arms.SUBSPACE:
        return _within(fitted.part("directions", arm.name)[:rank], fitted, role)
    if arm == arms.STEERING:
        return lambda states: fitted.part("vector", arm.name)
    return lambda states: fitted.mapped(states.of[role], arm.name) - states.own


def sham_map(fitted: Fitted, rank: int, seed: int) -> Step:
    """A random rotation about the map's means, landing as far from them as the map does."""
    weight, centre = fitted.part("weight"), fitted.part("recipient_mean")
    rotation = random_rotation(seed, *weight.shape).to(weight)

    def step(states: PairedStates) -> Tensor:
        turned = (states.of[DONOR] - fitted.part("donor_mean")) @ rotation
        return centre + with_norm_of(turned, states.mapped(fitted) - centre) - states.own

    return step


def noise(fitted: Fitted, rank: int, seed: int) -> Step:
    def step(states: PairedStates) -> Tensor:
        drawn = normal(derive_seed(seed, states.batch.names[0]), *states.own.shape).to(states.own)
        return with_norm_of(drawn, states.mapped(fitted) - states.own)

    return step


def shuffled_tokens(fitted: Fitted, rank: int, seed: int) -> Step:
    return lambda states: (
        shuffled(states.mapped(fitted), states.real, derive_seed(seed, states.batch.names[0]))
        - states.own
    )


def random_subspace(fitted: Fitted, rank: int, seed: int) -> Step:
    weight = fitted.part("weight")
    return _within(normal(seed, rank, len(weight)).to(weight), fitted)


def random_vector(fitted: Fitted, rank: int, seed: int) -> Step:
    steering = fitted.part("vector", arms.STEERING.name)
    vector = with_norm_of(normal(seed, len(steering)).to(steering), steering)
    return lambda states: vector


NULLS: dict[Arm, Callable[[Fitted, int, int], Step]] = {
    arms.SHAM_MAP: sham_map,
    arms.NOISE: noise,
    arms.SHUFFLED_TOKENS: shuffled_tokens,
    arms.RANDOM_SUBSPACE: random_subspace,
    arms.RANDOM_VECTOR: random_vector,
}
"""Each random null's step, from the fit, the subspace's k and the seed of one draw."""


def shuffled(state: Tensor, real: Tensor, seed: int) -> Tensor:
    """Each item's real positions in a random order. Padding stays where it is."""
    keys = normal(seed, *real.shape).to(real.device).masked_fill(~real, torch.inf)
    drawn, places = keys.argsort(stable=True), (~real).byte().argsort(stable=True)
    order = torch.empty_like(drawn).scatter_(1, places, drawn)
    return state.take_along_dim(order[..., None], dim=1)


def _within(directions: Tensor, fitted: Fitted, role: str = DONOR) -> Step:
    """The primary graft's step, projected on the span of these donor directions once mapped."""
    _, sizes, basis = torch.linalg.svd(directions @ fitted.part("weight"), full_matrices=False)
    # A direction that the map sends to nothing has no image to graft.
    basis = basis[sizes > 1e-5 * fitted.part("weight").abs().max()]
    return lambda states: (states.mapped(fitted, role) - states.own) @ basis.T @ basis


def skipping(network: TappedModel, paths: Sequence[str], inputs: Any, state: Tensor) -> Any:
    """The output with this state at the site, and each of these modules passing its input on."""
    with ExitStack() as stack:
        stack.enter_context(network.holding(network.tap, state))
        entries = [Site(path, side="input") for path in paths]
        seen = stack.enter_context(capture(network.model, entries))
        for entry in entries:
            stack.enter_context(edit(network.model, {entry.path: lambda _, at=entry: seen[at]}))
        return network.output(inputs)


def ablated(pair: Pair) -> AbstractContextManager[None]:
    return edit(pair.donor.model, {pair.config.ablate: torch.zeros_like})


def misfit(
    arm: Arm, donor: TappedModel, recipient: TappedModel, config: ActivationsConfig
) -> str | None:
    """Says why these weights cannot be copied, if so.

    Raises:
        InputError: A module that the settings name does not exist.
    """
    modules = [_module(arm, each, config) for each in (donor, recipient)]
    if modules[0] is None or modules[1] is None:
        return "the block has no module `mlp`; name one in weights_mlp"
    theirs, ours = _tensors(modules[0]), _tensors(modules[1])
    if not ours:
        return "the module at the site has no weights; name one in weights_block"
    if theirs.keys() != ours.keys():
        return f"only one of the networks has the weight '{min(theirs.keys() ^ ours.keys())}'"
    for name, tensor in ours.items():
        if theirs[name].shape != tensor.shape:
            return (
                f"the weight '{name}' has the shape {tuple(theirs[name].shape)} in the "
                f"{donor.role}, and {tuple(tensor.shape)} in the recipient"
            )
    return None


def borrowed(
    arm: Arm, donor: TappedModel, recipient: TappedModel, config: ActivationsConfig
) -> dict[str, Tensor]:
    """The donor's weights, to stand in for one call, under the names that the recipient's have."""
    source, home = (_module(arm, each, config) for each in (donor, recipient))
    assert source is not None and home is not None
    path = next(path for path, module in recipient.bare.named_modules() if module is home)
    theirs = _tensors(source)
    return {
        f"{path}.{name}".lstrip("."): theirs[name].detach().to(tensor)
        for name, tensor in _tensors(home).items()
    }


def _module(arm: Arm, network: TappedModel, config: ActivationsConfig) -> nn.Module | None:
    named = config.weights_mlp if arm == arms.WEIGHTS_MLP else None
    try:
        block = find_module(network.model, named or config.weights_block or network.tap.site.path)
    except InputError as error:
        raise InputError(f"In the {network.role}, for {arm.name}: {error}") from None
    return block if named or arm == arms.WEIGHTS_BLOCK else dict(block.named_children()).get("mlp")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
