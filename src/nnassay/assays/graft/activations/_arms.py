"""The arms of a graft of activations, the nulls that belong to each treatment, and the columns."""

from dataclasses import dataclass

from nnassay.evidence import Arm, Role, schema

BASELINE = Arm("recipient", Role.BASELINE, "the recipient, untouched")
DONOR = Arm("donor", Role.POSITIVE, "the donor itself")

PRIMARY = Arm("procrustes-task-free", Role.TREATMENT, "a rotation, fitted on task-free rows")
PROCRUSTES_TASK = Arm("procrustes-task", Role.TREATMENT, "a rotation, fitted on both strata")
RIDGE_FREE = Arm("ridge-task-free", Role.TREATMENT, "ridge regression, on task-free rows")
RIDGE_TASK = Arm("ridge-task", Role.TREATMENT, "ridge regression, on both strata")
CCA = Arm("cca", Role.TREATMENT, "the leading half of the canonical variates, on task-free rows")
IDENTITY = Arm("identity", Role.TREATMENT, "the donor's state as it is")
SUBSPACE = Arm("subspace", Role.TREATMENT, "the primary graft, in the top contrast directions")
STEERING = Arm("steering", Role.TREATMENT, "the mapped mean contrast, added everywhere")
ADAPTER = Arm("adapter", Role.TREATMENT, "a small module that imitates the primary graft")
WEIGHTS_MLP = Arm("weights-mlp", Role.TREATMENT, "the donor's MLP, copied")
WEIGHTS_BLOCK = Arm("weights-block", Role.TREATMENT, "the donor's whole block, copied")

SHAM_MAP = Arm("sham-map", Role.NULL, "the donor's state through a random orthogonal map")
NOISE = Arm("noise", Role.NULL, "a random step as long as the primary graft's")
SHUFFLED_TOKENS = Arm("shuffled-tokens", Role.NULL, "the donor's states, at shuffled positions")
RANDOM_SUBSPACE = Arm("random-subspace", Role.NULL, "the primary graft, in random directions")
RANDOM_VECTOR = Arm("random-vector", Role.NULL, "a random vector as long as the steering vector")

ADAPTER_LABELS = Arm("adapter-labels", Role.DIAGNOSTIC, "the same adapter, trained on labels")
ADAPTER_DISTILLED = Arm("adapter-distilled", Role.DIAGNOSTIC, "the same, on the donor's outputs")
PROBE = Arm("donor-probe", Role.DIAGNOSTIC, "a linear probe on the donor's state at the site")
SKIPPING = Arm("graft-and-skip", Role.DIAGNOSTIC, "the primary graft, with later modules skipped")

ABLATED = Arm("ablated", Role.BASELINE, "the donor, with one module's output set to zero")
RESCUED = Arm("rescued", Role.TREATMENT, "the ablated donor, given the intact donor's state")
SHAM_RESCUE = Arm("sham-rescue", Role.NULL, "likewise, through a random orthogonal map")

MAPS = {
    PRIMARY: ("procrustes", "task-free"),
    PROCRUSTES_TASK: ("procrustes", "task"),
    RIDGE_FREE: ("ridge", "task-free"),
    RIDGE_TASK: ("ridge", "task"),
    CCA: ("cca", "task-free"),
    IDENTITY: ("identity", "task-free"),
}
"""Each arm that grafts the whole state, with its kind of map and the rows that it is fitted on."""

WEIGHTS = (WEIGHTS_MLP, WEIGHTS_BLOCK)
TREATMENTS = (*MAPS, SUBSPACE, STEERING, ADAPTER, *WEIGHTS)
TRAINED = (ADAPTER, ADAPTER_LABELS, ADAPTER_DISTILLED, PROBE)
REFITTED = (PRIMARY, PROCRUSTES_TASK, RIDGE_TASK, ADAPTER)
"""The treatments of the seen/unseen split."""

RANDOM_NULLS: dict[Arm, tuple[Arm, ...]] = {
    **dict.fromkeys(MAPS, (SHAM_MAP, NOISE, SHUFFLED_TOKENS)),
    SUBSPACE: (RANDOM_SUBSPACE,),
    STEERING: (RANDOM_VECTOR,),
}

SCHEMA = schema(
    donor=str,
    recipient=str,
    pairs=str,
    step=str,
    donor_layer=str,
    recipient_layer=str,
    strength=float,
    rank=int,
)


def from_unrelated(treatment: Arm) -> Arm:
    return Arm(f"unrelated {treatment.name}", Role.NULL, "the same, from the unrelated donor")


def from_layer(path: str) -> Arm:
    return Arm(f"shuffled-layer {path}", Role.NULL, "another layer's state, in the primary graft")


def nulls_of(treatment: Arm) -> tuple[Arm, ...]:
    return (*RANDOM_NULLS.get(treatment, ()), from_unrelated(treatment))


@dataclass(frozen=True)
class Design:
    """What a look at the networks and the data settled, before any long work.

    Attributes:
        arms: Those that run.
        left_out: The name of each arm that cannot run, with the reason.
        layers: The donor's other layers whose states are nulls.
        rank: The subspace's k.
        obstacle: Why the recipient runs whole for every arm, if it must.
    """

    arms: tuple[Arm, ...]
    left_out: dict[str, str]
    layers: tuple[str, ...]
    rank: int
    obstacle: str | None

    def among(self, *arms: Arm) -> list[Arm]:
        """Those of these arms that run."""
        return [arm for arm in arms if arm in self.arms]

    @property
    def refitted(self) -> list[Arm]:
        """The arms of the seen/unseen split."""
        treatments = self.among(*REFITTED)
        nulls = dict.fromkeys(null for each in treatments for null in nulls_of(each))
        return [BASELINE, DONOR, *treatments, *self.among(*nulls)]
