"""Makes a subject of a language model and its tasks."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._config import LanguageConfig
from nnassay.assays.reliance._given import Given
from nnassay.assays.reliance._modes import Mode, switch_for
from nnassay.assays.reliance._outputs import differ
from nnassay.assays.reliance._reader import Reader
from nnassay.assays.reliance._restore import evaluating
from nnassay.assays.reliance._strata import Stratum
from nnassay.assays.reliance._subject import Condition, Subject
from nnassay.assays.reliance._tasks import Prompts
from nnassay.data.adapters import Adapter
from nnassay.lm import source_of
from nnassay.sites import unwrap


def language_subject(
    given: Given, adapter: Adapter | None, prompts: Prompts, config: LanguageConfig
) -> Subject:
    main = _reader(given.model, "model", prompts, config)
    readers = {arms.ON.name: main}
    if adapter and _attach(adapter, main) and given.switch is None:
        readers[arms.OFF.name] = _reader(given.model, "model", prompts, config)
    switch = switch_for(main.model.outer, given.switch)
    if given.switch is not None:
        main.obstacle = "a switch of your own may depend on the whole sequence"
    readers |= {arm: _reader(model, arm, prompts, config) for arm, model in given.others.items()}
    for reader in readers.values():
        reader.choose_path()
    conditions = {arm: Condition(reader.model.outer, reader) for arm, reader in readers.items()}
    conditions.setdefault(arms.OFF.name, Condition(main.model.outer, main, switch))
    strata = {name: Stratum(name, asked) for name, asked in prompts.strata.items()}
    return Subject(conditions, strata, "accuracy", config, about=_about(readers, adapter, prompts))


def _reader(given: Any, role: str, prompts: Prompts, config: LanguageConfig) -> Reader:
    """The runner works inside any wrapper, and is told of the wrapper apart."""
    outer = given[0] if isinstance(given, tuple | list) and len(given) == 2 else None
    if isinstance(outer, nn.Module):
        given = unwrap(outer), given[1]
    reader = Reader(source_of(given, role, config.device, config.dtype), prompts, config)
    if outer is not None:
        reader.wrap(outer)
    elif getattr(reader.model.module, "peft_config", None) and role == "model":
        raise InputError(
            f"{given} holds an adapter beside its weights. Give the base model's own folder."
        )
    return reader


def _attach(adapter: Adapter, reader: Reader) -> bool:
    """Whether the base itself changed, as under PiSSA, trained biases or saved embeddings."""
    untouched = _probe(reader)
    reader.wrap(adapter.put_on(reader.model.module, reader.source.name))
    return differ([untouched], [_probe(reader, switch_for(reader.model.outer, None))])


def _probe(reader: Reader, mode: Mode | None = None) -> Tensor:
    model = reader.model
    ids = model.pad([next(iter(reader.questions.values())).prompt[:8]])
    with evaluating(model.outer), model.running():
        if mode is None:
            return model.plain_logits(ids)
        return mode.run(model.outer, None, lambda: model.plain_logits(ids))


def _about(
    readers: Mapping[str, Reader], adapter: Adapter | None, prompts: Prompts
) -> dict[str, Any]:
    main = readers[arms.ON.name].source
    named = {"model" if arm == arms.ON.name else arm: each.source for arm, each in readers.items()}
    hashes = {
        f"{kind} of the {role}": value
        for role, s in named.items()
        for kind, value in s.identity.items()
    }
    return {
        "config": {role: source.name for role, source in named.items()}
        | {"adapter": adapter and str(adapter.folder), "device": main.device, "dtype": main.dtype},
        "hashes": hashes | {"adapter's config": digest(adapter and adapter.config)},
        "details": {"prompts": [row for reader in readers.values() for row in reader.samples()]},
        "notes": list(dict.fromkeys([*prompts.notes, *_notes(readers)])),
    }


def _notes(readers: Mapping[str, Reader]) -> Iterator[str]:
    if arms.OFF.name in readers:
        yield (
            "The adapter changes the base model's own weights, so 'off' ran on a second copy of "
            "the base model."
        )
    for reader in readers.values():
        yield from reader.notes()
