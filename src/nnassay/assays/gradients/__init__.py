"""Is the gradient that autograd gives the true one, at the precision in use?"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from nnassay._settings import checks_keywords
from nnassay.assays.gradients._claims import CLAIM, GradientsConfig
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    import torch

__all__ = ["CLAIM", "assert_gradients", "check_factory", "check_gradients"]

_MOST_LISTED = 10


@checks_keywords
def check_gradients(
    fn: Callable[..., Any],
    inputs: Any = (),
    *,
    autocast: "torch.dtype | str | None" = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Checks autograd's gradient for each floating-point input and each trainable parameter.

    The check is made in the dtypes that they have. A wrong gradient's finding names the operation,
    the line, the cause and a remedy. It says nothing of other inputs or weights.

    Examples:
        >>> import torch, nnassay
        >>> x = torch.tensor([7.0], dtype=torch.bfloat16)
        >>> result = nnassay.check_gradients(torch.sigmoid, (x,))
        >>> result.findings[0].verdict, result.evidence["cause"][0]
        ('refuted', 'saturation')

    Args:
        fn: A function or a module. It returns a tensor or several, or a mapping with a `loss`.
            The parameters of modules that a function closes over are checked too.
        inputs: A tuple of its arguments, or a dict of its keyword arguments.
        autocast: `torch.bfloat16` or `torch.float16`, to call `fn` under autocast.
        seed: Of the function's own random draws, and of the directions tried.
        out: A folder to write the run to.
        progress: Whether a long search for a fault shows its progress on stderr.

    Raises:
        InputError: There is no floating-point tensor to check, or `fn` raises.
    """
    config = GradientsConfig.of({"seed": seed, "autocast": autocast})
    runner = Runner(out, progress=progress)
    from nnassay.assays.gradients._check import run_check

    return run_check(fn, inputs, config, runner)


def check_factory(
    make: Callable[[], Any],
    digest: str,
    settings: Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None,
    workers: int = 1,
) -> Result:
    """`check_gradients` of the `(fn, inputs)` that a factory makes, moved and cast as asked.

    Args:
        digest: Tells this factory's code from another's.
    """
    config, runner = GradientsConfig.of(settings), Runner(out, workers)

    from nnassay.assays.gradients._check import made_by, run_check

    return run_check(*made_by(make, config), config, runner, {"factory": digest})


@checks_keywords
def assert_gradients(
    fn: Callable[..., Any],
    inputs: Any = (),
    *,
    autocast: "torch.dtype | str | None" = None,
    seed: int = 0,
    allow_inconclusive: bool = False,
) -> None:
    """For a test suite: `check_gradients`, failing unless every gradient is supported.

    Args:
        allow_inconclusive: Lets a gradient pass that cannot be checked, as at a ReLU's kink.

    Raises:
        AssertionError: With the findings that failed.
    """
    __tracebackhide__ = True
    findings = check_gradients(fn, inputs, autocast=autocast, seed=seed, progress=False).findings
    passing = ("supported", "inconclusive") if allow_inconclusive else ("supported",)
    if failed := [finding for finding in findings if finding.verdict not in passing]:
        failed.sort(key=lambda finding: finding.verdict != "refuted")
        lines = [f"{len(failed)} of {len(findings)} gradients are not supported."]
        lines += map(str, failed[:_MOST_LISTED])
        if len(failed) > _MOST_LISTED:
            lines.append("nnassay.check_gradients lists the rest.")
        raise AssertionError("\n".join(lines))
