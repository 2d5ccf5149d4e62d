"""Tells the audit of a model from the audit of rules, and checks that the arguments fit it."""

import os
from typing import Any

from torch import nn

from nnassay._errors import InputError
from nnassay.assays.audit._config import ModelConfig, RuleConfig
from nnassay.assays.audit._given_rules import rules_of
from nnassay.assays.audit._of_model import Extras, audit_model
from nnassay.assays.audit._of_rules import audit_rules
from nnassay.data import DataSet, load_data_set
from nnassay.data.examples import data_set_from
from nnassay.runs import Result, Runner
from nnassay.training import Rule


def dispatch(
    subject: Any, data: Any, test: Any, extras: Extras, settings: dict[str, Any], runner: Runner
) -> Result:
    if isinstance(subject, nn.Module) and not isinstance(subject, Rule):
        if isinstance(data, str | os.PathLike) or test is not None:
            raise InputError(
                "A trained model is audited on held-out examples, prepared as it takes them. Give "
                "those as the data: (x, y), a Dataset or a DataLoader."
            )
        return audit_model(subject, data, extras, ModelConfig.of(settings), runner)
    if given := [name for name, value in vars(extras).items() if value is not None]:
        raise InputError(
            f"`{given[0]}` is for the audit of a trained model. Leave it out for rules."
        )
    config = RuleConfig.of(settings)
    rules = rules_of(subject if isinstance(subject, list | tuple) else [subject])
    return audit_rules([(rule, config) for rule in rules], _data_set(data, test, config), runner)


def _data_set(data: Any, test: Any, config: RuleConfig) -> DataSet:
    if not isinstance(data, str | os.PathLike):
        return data_set_from(data, test, config.seed)
    if test is not None:
        raise InputError(
            f"`test` goes with tensors or a Dataset. Put a test split in {data} itself."
        )
    return load_data_set(data)
