"""The models, tasks and settings of a run, checked against each other before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnassay._errors import InputError
from nnassay.assays.graft._config import GraftConfig
from nnassay.assays.graft._encoded import EncodedBank, EncodedTask
from nnassay.assays.graft._prompts import TaskPrompts
from nnassay.lm import ModelSource, Source, source_of
from nnassay.maps import KINDS


@dataclass(frozen=True)
class Case:
    """One donor, recipient and task, each by its index, and the settings that may be searched."""

    donor: int
    recipient: int
    task: int
    donor_layers: tuple[int, ...]
    recipient_layers: tuple[int, ...]
    maps: tuple[str, ...]


class Experiment:
    """All that a worker needs, apart from the weights."""

    def __init__(
        self,
        pairs: Sequence[tuple[ModelSource, ModelSource]],
        tasks: Sequence[TaskPrompts],
        config: GraftConfig,
    ) -> None:
        self.tasks, self.config = tasks, config
        self.models: list[Source] = []
        self.cases: list[Case] = []
        known: dict[object, int] = {}

        def index(given: ModelSource, role: str) -> int:
            key = tuple(map(id, given)) if isinstance(given, tuple | list) else str(given)
            if key not in known:
                self.models.append(source_of(given, role, config.device, config.dtype))
                known[key] = len(self.models) - 1
            return known[key]

        for given_donor, given_recipient in pairs:
            donor, recipient = index(given_donor, "donor"), index(given_recipient, "recipient")
            searched = (
                _layers(self.models[donor], config.donor_layers, "donor"),
                _layers(self.models[recipient], config.recipient_layers, "recipient"),
                _maps(self.models[donor], self.models[recipient], config),
            )
            self.cases += [Case(donor, recipient, task, *searched) for task in range(len(tasks))]
        self.encoded = [[EncodedTask(model, task) for task in tasks] for model in self.models]
        for of_model in self.encoded:
            for encoded in of_model:
                encoded.check_context()
        self.banks = [EncodedBank(model, config) for model in self.models]

    def where(self, case: Case) -> dict[str, str]:
        return {
            "donor": self.models[case.donor].name,
            "recipient": self.models[case.recipient].name,
            "task": self.tasks[case.task].task.name,
        }

    def columns(self, case: Case, split: str) -> dict[str, object]:
        """What every row of a case and a split has."""
        where = self.where(case)
        return {**where, "stratum": where["task"], "split": split, "seed": self.config.seed}


def _layers(model: Source, wanted: tuple[int, ...] | None, role: str) -> tuple[int, ...]:
    for layer in wanted or ():
        if not 0 <= layer < model.depth:
            raise InputError(
                f"The {role} layer {layer} is out of range: {model.name} has layers 0 to "
                f"{model.depth - 1}. Name one of those, or none to search them all."
            )
    return wanted or tuple(range(model.depth))


def _maps(donor: Source, recipient: Source, config: GraftConfig) -> tuple[str, ...]:
    possible = [kind for kind in KINDS if kind != "identity" or donor.width == recipient.width]
    if not set(config.maps or ()) <= set(possible):
        raise InputError(
            f"The identity map needs equal widths, and the donor has {donor.width} to the "
            f"recipient's {recipient.width}. Use {', '.join(possible)}."
        )
    return tuple(kind for kind in possible if kind in (config.maps or possible))
