"""Makes a subject of any module, with the user's items, metric and switch."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nnassay._errors import InputError
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._config import RelianceConfig
from nnassay.assays.reliance._given import Given
from nnassay.assays.reliance._modes import Mode, switch_for
from nnassay.assays.reliance._scores import accuracy
from nnassay.assays.reliance._strata import Stratum
from nnassay.assays.reliance._subject import Condition, Subject
from nnassay.models import code_hash
from nnassay.sites import check_placed, unwrap


def module_subject(given: Given, strata: Mapping[str, Any], config: RelianceConfig) -> Subject:
    models = {arms.ON.name: given.model} | given.others
    for arm, model in models.items():
        _check_model("model" if arm == arms.ON.name else arm, model, config)
    metric = accuracy if given.metric is None else given.metric
    if not callable(metric):
        raise InputError(
            f"The metric is {metric!r}. Give a function of (model, batch), or None for accuracy; "
            "the switch is the next argument."
        )
    conditions = {arm: Condition(model, metric) for arm, model in models.items()}
    conditions |= {arm: Condition(given.model, metric, mode) for arm, mode in _modes(given).items()}
    code = {name: getattr(given, name) for name in ("metric", "switch", "oracle", "sham", "heads")}
    return Subject(
        conditions,
        {name: Stratum(name, items) for name, items in strata.items()},
        "score" if given.metric else "accuracy",
        config,
        given.heads,
        {
            "config": {"model": type(unwrap(given.model)).__name__},
            "hashes": {f"code of the {name}": code_hash(each) for name, each in code.items()},
        },
    )


def _modes(given: Given) -> dict[str, Mode]:
    modes = {arms.OFF.name: switch_for(given.model, given.switch)}
    if given.oracle is not None:
        modes[arms.ORACLE.name] = Mode("oracle", given.oracle)
    if given.sham is True:
        if given.oracle is None or not modes[arms.ORACLE.name].takes_batch:
            raise InputError(
                "sham=True gives the oracle other items, so it needs an oracle(model, batch). "
                "Give one, or a sham of your own."
            )
        modes[arms.SHAM.name] = Mode("oracle", given.oracle, mismatched=True)
    elif given.sham:
        modes[arms.SHAM.name] = Mode("sham", given.sham)
    return modes


def _check_model(role: str, model: Any, config: RelianceConfig) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The {role} is a {type(model).__name__}. Give every model as a torch module, or every "
            "model as a language model's name, folder or (model, tokenizer) pair."
        )
    check_placed(model, role, config.device, config.dtype)
