"""Every arm's vectors: fitted on contrasts, drawn at random, or carried over from a donor."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.steer import _design as names
from nnassay.assays.steer._case import SteeredModel, Steering
from nnassay.assays.steer._design import OWN_VECTOR, VECTOR
from nnassay.assays.steer._items import letter_of
from nnassay.data import Contrast, Template
from nnassay.experiments.bank import Bank, LayerMaps, bank_texts, layers_in
from nnassay.experiments.engine import randomized, with_permuted_labels
from nnassay.experiments.language import LanguageHolder
from nnassay.runs import Job, Needs, Output

_LEAST_BUDGET = 1e-4


def mean_difference(positive: Tensor, negative: Tensor) -> Tensor:
    """`mean(positive - negative)`, from [pair, width] states (Rimsky et al., 2024)."""
    return (positive - negative).mean(dim=0)


def pca(positive: Tensor, negative: Tensor) -> Tensor:
    """The first principal axis of the differences, uncentred, on the side of their mean."""
    differences = positive - negative
    axis = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    return axis * (differences.mean(dim=0) @ axis).sign()


def probe(positive: Tensor, negative: Tensor) -> Tensor:
    """The weights of a logistic regression that tells each pair's sides apart."""
    from sklearn.linear_model import LogisticRegression

    differences = positive - negative
    # At a unit RMS norm, the penalty means the same in every layer and model.
    scaled = differences / differences.square().sum(dim=1).mean().sqrt().clamp(min=1e-30)
    rows, labels = torch.cat([scaled, -scaled]).double(), np.repeat([1, 0], len(scaled))
    fitted = LogisticRegression(fit_intercept=False, max_iter=1000).fit(rows.numpy(), labels)
    return torch.from_numpy(fitted.coef_[0]).float()


METHODS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean-difference": mean_difference,
    "pca": pca,
    "probe": probe,
}


class Donor:
    """The model that the vector is fitted in, and the texts that pair its states with ours.

    Attributes:
        case: Its layers are those at the relative depths of the steered model's.
    """

    def __init__(self, holder: LanguageHolder, ours: SteeredModel) -> None:
        theirs, own = holder.source, ours.holder.source
        if ours.config.map == "identity" and theirs.width != own.width:
            raise InputError(
                f"The identity map needs equal widths, and the donor has {theirs.width} to the "
                f"model's {own.width}. Use another map."
            )
        layers = [
            max(round((layer + 1) * theirs.depth / own.depth) - 1, 0) for layer in ours.layers
        ]
        self.case = SteeredModel(holder, ours.inputs, ours.config, layers, None)
        texts = bank_texts(Template.DEFAULT, ours.config.seed)
        self._bank, self._our_bank = Bank(theirs, texts), Bank(own, texts)

    def fit(self, case: SteeredModel, job: Job, needs: Needs) -> Output:
        """The donor's vectors, and its states on the bank."""
        output = self._bank.states(case.holder)
        output.arrays |= {name: each.numpy() for name, each in _fitted(case)[0].items()}
        return output

    def our_states(self, case: SteeredModel, job: Job, needs: Needs) -> Output:
        return self._our_bank.states(case.holder)

    def carried(self, case: SteeredModel, needs: Needs, arms: Iterable[str]) -> dict[str, Tensor]:
        """The donor's vectors of these arms after the map, and its true one after shuffled maps."""
        config, rows = case.config, self._bank.rows_shared_with(self._our_bank)
        maps = LayerMaps(
            layers_in(needs["donor"], rows),
            layers_in(needs["bank"], self._our_bank.rows_shared_with(self._bank)),
        )

        def through(maps: LayerMaps, arm: str) -> Tensor:
            by_layer = torch.from_numpy(needs["donor"][arm]).double().unbind(1)
            routes = zip(self.case.layers, case.layers, by_layer, strict=True)
            moved = [maps.fit(start, end, config.map).linear(each) for start, end, each in routes]
            return torch.stack(moved, dim=1).float()

        seeds = (derive_seed(config.seed, "pairs", draw) for draw in range(config.draws))
        mismatched = [through(maps.shuffled(seed, int(rows.sum())), VECTOR.name) for seed in seeds]
        carried = {arm: through(maps, arm) for arm in arms}
        return carried | {names.SHUFFLED_PAIRS: torch.cat(mismatched)}


def fit_vectors(
    case: SteeredModel, job: Job, needs: Needs, given: Tensor | None, donor: Donor | None
) -> Output:
    """Every arm's vectors as [draw, layer, width], and each layer's budget and typical norm.

    Args:
        given: The user's own vectors, as [layer, width].
    """
    config = case.config
    vectors, norms = _fitted(case)
    if given is not None:
        vectors[VECTOR.name] = given[None].contiguous()
    if donor:
        vectors = donor.carried(case, needs, vectors) | {OWN_VECTOR.name: vectors[VECTOR.name]}
    ones = {"": torch.ones_like(vectors[VECTOR.name][0])}
    drawn = (randomized(ones, derive_seed(config.seed, draw)) for draw in range(config.draws))
    vectors[names.RANDOM_VECTOR] = torch.stack([each[""] for each in drawn])
    budgets = np.full(len(case.layers), config.budget)
    if config.ablate:
        # Where removing all of the direction does less harm, that is every arm's budget.
        units = torch.nn.functional.normalize(vectors[VECTOR.name][0], dim=1, eps=1e-30)
        whole = [Steering(*each, 1.0, True) for each in zip(case.layers, units, strict=True)]
        budgets = np.fmin(budgets, case.harm(whole, case.tuning).mean(axis=1).clip(_LEAST_BUDGET))
    arrays = {name: each.numpy() for name, each in (vectors | {"norms": norms}).items()}
    return Output(arrays=arrays | {"budgets": budgets}, facts={"layers": list(case.layers)})


def _fitted(case: SteeredModel) -> tuple[dict[str, Tensor], Tensor]:
    """The vectors from the true labels and from shuffled ones, and the states' median norms.

    The states are those of the letter, or else their mean over the response.
    """
    config, items = case.config, case.inputs.splits.fit
    scorer, pairs = case.scorer(items), items.read()
    pool: Any = "differing" if case.inputs.lettered else "mean"
    found = [
        each[:, list(case.layers)]
        for part in items.parts(256)
        for each in scorer.states(part.indices.tolist(), pool=pool)
    ]
    scorer.clear()
    states = torch.stack(found).permute(2, 1, 0, 3).nan_to_num(0, 0, 0)

    def vectors(swapped: Tensor) -> Tensor:
        sides = torch.where(swapped[:, None], states.flip(1), states)
        return torch.stack([METHODS[config.method](*layer) for layer in sides])

    fitted = {VECTOR.name: vectors(torch.zeros(len(pairs), dtype=torch.bool))[None]}
    if config.method != "pca":
        seeds = (derive_seed(config.seed, draw) for draw in range(config.draws))
        shuffled = [vectors(_half_of(pairs, seed, case.inputs.lettered)) for seed in seeds]
        fitted[names.SHUFFLED_LABELS] = torch.stack(shuffled)
    return fitted, states.norm(dim=-1).flatten(1).median(dim=1).values


def _half_of(pairs: Sequence[Contrast], seed: int, lettered: bool) -> Tensor:
    """Which pairs the shuffled null swaps: half of each letter's, so that the letters stay even."""
    letters = np.array([letter_of(pair) if lettered else "" for pair in pairs])
    swapped = np.zeros(len(pairs), dtype=bool)
    for letter in set(letters.tolist()):
        own = [pair for pair, each in zip(pairs, letters, strict=True) if each == letter]
        shuffled = with_permuted_labels(own, derive_seed(seed, letter))
        swapped[letters == letter] = [a != b for a, b in zip(own, shuffled, strict=True)]
    return torch.from_numpy(swapped)
