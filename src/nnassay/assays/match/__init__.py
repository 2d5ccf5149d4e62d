"""Two computations should agree, and differ a little. Is that a bug, or rounding?"""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.match._claims import CLAIMS, NOT_COMPARED, MatchConfig, ModelConfig
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    import torch

    from nnassay.lm import ModelSource

__all__ = ["CLAIMS", "ModelConfig", "assert_match", "check_factory", "check_match", "check_model"]


@checks_keywords
def check_match(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any = (),
    *,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Checks whether two computations do the same maths, and are equally accurate.

    There is no tolerance to set. A refuted finding names the first operation at fault, with its
    module and line. It says nothing of other inputs or weights.

    Examples:
        >>> import torch, nnassay
        >>> x = torch.linspace(-3, 3, 100).bfloat16()
        >>> result = nnassay.check_match(torch.nn.GELU(), torch.nn.GELU("tanh"), (x,))
        >>> result.findings[0].claim, result.findings[0].verdict
        ('same-maths', 'refuted')

    Args:
        reference: A function or a module. It returns tensors, arrays or numbers, nested in any way.
        candidate: One that should return the same.
        inputs: A tuple of their arguments, or a dict of their keyword arguments.
        seed: Of the random numbers that either side draws, and of the check's own.
        out: A folder to write the run to.

    Raises:
        InputError: A side raises, or the two do not return the same things.
    """
    config, runner = MatchConfig.from_arguments(locals()), Runner(out)
    from nnassay.assays.match._check import run_check

    return run_check(reference, candidate, inputs, config, runner)


@checks_keywords
def assert_match(
    reference: Callable[..., Any], candidate: Callable[..., Any], inputs: Any = (), *, seed: int = 0
) -> None:
    """For a test suite: `check_match`, failing unless both of its claims are supported.

    It warns of any output that it could not compare, such as a cache object.

    Raises:
        AssertionError: With the first finding that failed.
    """
    __tracebackhide__ = True
    result = check_match(reference, candidate, inputs, seed=seed)
    if skipped := [note for note in result.notes if note.startswith(NOT_COMPARED)]:
        warnings.warn(f"{' '.join(skipped)} Return their tensors to check them.", stacklevel=3)
    for finding in result.findings:
        if finding.verdict != "supported":
            raise AssertionError(str(finding))


@checks_keywords
def check_model(
    model: "ModelSource",
    *,
    adapter: str | os.PathLike[str] | None = None,
    tokens: int = 16,
    any_base: bool = False,
    seed: int = 0,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """`check_match` of what should hold for any causal language model.

    A batch is held against its rows, padded texts against bare ones, one pad token against another,
    the KV cache against one pass, the start of a text against the whole, and SDPA against eager
    attention.

    Args:
        model: A hub name, a folder, or a `(model, tokenizer)` pair.
        adapter: A PEFT adapter's folder, for a model that is given by name or folder. It is on in
            every check, and one more holds the merged weights against it.
        tokens: The length of the texts. Raise it past a sliding window to check that too.
        any_base: Goes on although the adapter names another base model.
        dtype: To load the model in; by default float32.

    Raises:
        InputError: The model or the adapter cannot be loaded.
    """
    config, runner = ModelConfig.from_arguments(locals()), Runner(out, progress=progress)
    held, notes = None, []
    if adapter is not None:
        from nnassay.data.adapters import Adapter

        if not isinstance(model, str | os.PathLike):
            raise InputError(
                "An adapter would change the model that you gave. Give the model's name or "
                "folder, or merge a copy yourself and call check_match on the two."
            )
        held = Adapter.read(adapter)
        notes = held.check_base(os.fspath(model), any_base=config.any_base) + held.check_config()
    from nnassay.assays.match._language import run_model

    return run_model(model, held, config, runner, notes)


def check_factory(
    make: Callable[..., Any], settings: Mapping[str, Any], *, out: str | os.PathLike[str] | None
) -> Result:
    """`check_match` of the `(reference, candidate, inputs)` that a factory makes."""
    config, runner = MatchConfig.of(settings), Runner(out)
    from nnassay.assays.match._check import run_factory

    return run_factory(make, config, runner)
