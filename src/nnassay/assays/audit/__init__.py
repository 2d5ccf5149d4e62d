"""Does a learning rule train the deep layers?"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnassay.assays.audit._claims import CLAIMS
from nnassay.assays.audit._config import RuleConfig
from nnassay.data import load_data_set
from nnassay.runs import Result, Runner

if TYPE_CHECKING:
    from torch import nn

    from nnassay.assays.audit._given_rules import RuleSource
    from nnassay.assays.audit._model_jobs import Credit, Frozen

__all__ = ["CLAIMS", "audit", "audit_each"]


def audit(
    model: "nn.Module | RuleSource | Sequence[RuleSource]",
    data: Any,
    *,
    blocks: "str | Sequence[str | nn.Module] | None" = None,
    credit: "Credit | None" = None,
    frozen: "Frozen | None" = None,
    step: int | None = None,
    earlier: Result | None = None,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Tests whether a classifier's blocks were really trained, or whether a rule trains them.

    A model is measured as it is, and comes back as it was. A rule is trained over seeds, beside
    backprop and its own twin with frozen blocks. The findings are `stays-finite`, `scale-stable`,
    `reference-valid`, the advisory `no-drift`, `depth-useful`, and each layer's `credit-aligned`.

    Examples:
        >>> import torch, nnassay
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        >>> data = torch.randn(200, 8), torch.randint(8, (200,))
        >>> found = nnassay.audit(model, data, blocks=["0", "1"], progress=False).findings
        >>> found[1].claim, found[1].verdict
        ('scale-stable', 'supported')

    Args:
        model: A trained classifier. Or a rule, or a list of rules: each a `Rule`, or one of `bp`,
            `fa`, `dfa`, `ep`, `state-bridge` and `credit-bridge`.
        data: `(x, y)`, a `Dataset` or a `DataLoader`: held-out examples for a model, and training
            examples for rules. Rules also take `digits`, `mnist1d`, a file or a folder.
        blocks: A model's blocks in order, or the path of their list. By default they are found.
        credit: A function from a model's states and error to its rule's credit for each state.
        frozen: The model trained with its blocks frozen; or its accuracy; or a function that
            trains, in place, the fresh twin that it is given.
        step: How far the model's training has come, for the figure of its history.
        earlier: The last audit of the same training, whose history this one continues.
        test: Held-out examples for rules. By default a fifth of each class is held out.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs.
        progress: Whether to show progress on stderr.
        **settings: `seed`, `device`, `dtype`, `profile`, `max_growth`, `min_gradient`,
            `max_drift`, `margin`, `examples`, `probe`, `draws` and `batch_size`. For rules also
            `seeds`, `architecture`, `depth`, `width`, `epochs`, `rate`, `weight_decay`,
            `penalties`, `augment` and `standardize`. The manual describes them.

    Raises:
        InputError: Before any long work, for a model, rule, data or setting that cannot serve.
    """
    runner = Runner(out, workers, progress)
    from nnassay.assays.audit._dispatch import dispatch
    from nnassay.assays.audit._of_model import Extras

    extras = Extras(blocks, credit, frozen, step, earlier)
    return dispatch(model, data, test, extras, settings, runner)


def audit_each(setups: Sequence[tuple[str, dict[str, Any]]], data: str, runner: Runner) -> Result:
    """`audit` for built-in rules that each have their own network and penalties, in one run."""
    configs = [(name, RuleConfig.of(settings)) for name, settings in setups]
    loaded = load_data_set(data)
    from nnassay.assays.audit._of_rules import audit_rules
    from nnassay.training import RULES

    rules = [(RULES[name](), config) for name, config in configs]
    return audit_rules(rules, loaded, runner)
