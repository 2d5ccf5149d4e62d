"""Does a learning rule train the deep layers?

`_claims` has the arms and claims, and `_diagnostics` what is measured. `_of_model` measures a
trained model, and `_of_rules` trains networks by rules first. `_page` and `_figures` report.
"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.audit._claims import CLAIMS
from nnassay.assays.audit._config import ModelConfig, RuleConfig
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    import torch
    from torch import nn

    from nnassay.assays.audit._of_model import Credit, Frozen
    from nnassay.assays.audit._of_rules import GivenRule

__all__ = ["CLAIMS", "audit"]

_FOR_MODELS = ("blocks", "credit", "frozen", "step", "earlier")
_FOR_RULES = (
    "test",
    *(name for name in RuleConfig.model_fields if name not in ModelConfig.model_fields),
)


@checks_keywords
def audit(
    model: "nn.Module | GivenRule | Sequence[GivenRule]",
    data: Any,
    *,
    blocks: "str | Sequence[str | nn.Module] | None" = None,
    credit: "Credit | None" = None,
    frozen: "Frozen | None" = None,
    step: int | None = None,
    earlier: Result | None = None,
    test: Any = None,
    architecture: "str | Callable[[], nn.Sequential] | None" = None,
    depth: int | None = None,
    width: int | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    weight_decay: float | None = None,
    penalties: float | Sequence[float] | None = None,
    augment: bool | None = None,
    standardize: bool | None = None,
    profile: str | None = None,
    max_growth: float | None = None,
    min_gradient: float | None = None,
    max_drift: float | None = None,
    margin: float | None = None,
    draws: int | None = None,
    examples: int | None = None,
    probe: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Tests whether a classifier's blocks were really trained, or whether a rule trains them.

    A model is measured as it is, and comes back as it was. A rule is trained over seeds, beside
    backprop and a baseline with frozen blocks. The findings are `stays-finite`, `scale-stable`,
    `reference-valid`, the advisory `no-drift`, `depth-useful`, and each layer's `credit-aligned`.
    `blocks` to `earlier` are for a model only, and `test` to `standardize` for rules only.

    Examples:
        >>> import torch, nnassay
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        >>> data = torch.randn(200, 8), torch.randint(8, (200,))
        >>> found = nnassay.audit(model, data, blocks=["0", "1"], progress=False).findings
        >>> found[1].claim, found[1].verdict
        ('scale-stable', 'supported')

    Args:
        model: A trained classifier. Or a rule, or a list of rules: each a `Rule`, or a name such
            as `fa` or `dfa`. A pair `(rule, {...})` gives a rule its own `architecture`, `depth`,
            `width`, `epochs`, `rate` or `penalties`.
        data: `(x, y)`, a `Dataset` or a `DataLoader`: held-out examples for a model, and training
            examples for rules. Rules also take `digits`, `mnist1d`, a file or a folder.
        blocks: A model's blocks in order, or the path of their list. By default they are found.
        credit: A function from a model's states and error to its rule's credit for each state.
        frozen: The model trained with its blocks frozen; or its accuracy; or a function that
            trains, in place, the fresh copy that it is given.
        step: How far the model's training has come, for the figure of its history.
        earlier: The last audit of the same training, whose history this one continues.
        test: Held-out examples for rules. By default a fifth of each class is held out.
        architecture: `mlp` (the default), `vit`, `resnet`, or a function that returns
            `nn.Sequential(stem, *blocks, head)`.
        depth: A built-in network's blocks; 4 by default.
        width: Its features in a state; 64.
        seeds: Trainings of each arm; 3.
        epochs: By default, enough for 1,000 steps.
        rate: AdamW's first learning rate; 0.01.
        weight_decay: AdamW's; 0.01.
        penalties: Each weight of a penalty on the blocks' outputs to train with; 0.
        augment: Whether to crop and flip the training images; no.
        standardize: Whether to scale the inputs to mean 0 and variance 1; yes.
        profile: The set of thresholds, `cifar10-mlp`, which the next four override.
        max_growth: The threshold of `scale-stable`; 50.
        min_gradient: That of `reference-valid`; 1e-7.
        max_drift: That of `no-drift`; 0.3.
        margin: The gain in accuracy that `depth-useful` must exceed; 0.02.
        draws: Of the null of `credit-aligned`; 19.
        examples: Held-out examples for growth, gradient and drift; 1,280.
        probe: Examples for each layer's measures; 128, or a model's batch size.
        batch_size: 128. For a model it changes memory only, and suits the inputs' size.
        seed: Seeds every random choice.
        device: By default a model's own, and for rules a GPU if there is one.
        dtype: By default a model's own, and for rules float32.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: Before any long work, for a model, rule, data or setting that cannot serve.
    """
    given = dict(locals())
    runner = Runner(out, workers, progress)
    from torch import nn

    from nnassay.assays.audit._of_model import audit_model
    from nnassay.assays.audit._of_rules import audit_rules
    from nnassay.training import Rule

    if isinstance(model, nn.Module) and not isinstance(model, Rule):
        _refuse(given, _FOR_RULES, "rules", "a trained model")
        config = ModelConfig.from_arguments(given)
        return audit_model(model, data, config, runner, blocks, credit, frozen, step, earlier)
    _refuse(given, _FOR_MODELS, "a trained model", "rules")
    return audit_rules(model, data, test, RuleConfig.from_arguments(given), runner)


def _refuse(given: dict[str, Any], names: Sequence[str], theirs: str, ours: str) -> None:
    for name in names:
        if given[name] is not None:
            raise InputError(f"`{name}` is for the audit of {theirs}. Leave it out for {ours}.")
