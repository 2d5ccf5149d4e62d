"""What the report of a graft says in words: its claims, its method and its call."""

from collections.abc import Mapping
from typing import Any

from nnassay.assays.graft._config import GraftConfig
from nnassay.maps import KINDS
from nnassay.report import Rerun, Yours, listed, python_call, settings_in, shell_command
from nnassay.runs import Manifest

MEANINGS = {
    "transfers": "The donor's task vector gives the recipient the skill.",
    "own-vector-works": "The recipient's own task vector gives it the skill.",
    "share-recovered": "The share of the own vector's gain that the donor's vector recovers.",
}


def method(manifest: Manifest) -> str:
    config = manifest.config
    pairs = zip(config["donor"], config["recipient"], strict=True)
    tasks = listed(
        f"'{each['task']}' ({each['fit']}/{each['select']}/{each['test']})"
        for each in manifest.details["cases"]
    )
    maps = listed(config["maps"] or KINDS, "or") + ", as the widths allow" * (not config["maps"])
    return (
        f"We grafted task vectors {listed(f'from {a} into {b}' for a, b in pairs)}, for the "
        f"task{'s' * (len(config['task']) > 1)} {tasks}, where the counts are the items of three "
        "disjoint splits: fit, select and test. A task vector is the mean last-token state at a "
        f"block's output over {config['vector_prompts']} {config['shots']}-shot prompts from the "
        f"fit split, in the template {config['template']!r}. Maps from donor to recipient were "
        "fitted on task-free rows: prompts of other tasks, and prose. The layers, the "
        f"map ({maps}) and whether to replace the state or to add to it (at strength "
        f"{listed((f'{s:g}' for s in config['strengths']), 'or')}) were chosen on the select "
        "split, by the same search for the graft and for each null. Accuracy is exact match of the "
        "greedy continuation on the test split. The baselines were the zero-shot recipient and the "
        "commonest answer. The nulls were the donor's vector through a random orthogonal map, the "
        "same through a map fitted on mismatched rows, and a random vector of the same norm "
        f"({config['draws']} draws each), the donor's vector of an unrelated task, and the map's "
        "intercept alone. The positive controls were the few-shot recipient and the recipient's "
        f"own task vector. The margin was {config['margin']:g} in accuracy, and the donor had to "
        "gain as much from examples. Items are the unit of replication, so the findings hold for "
        "these checkpoints only."
    )


def rerun(config: Mapping[str, Any]) -> Rerun:
    settings = settings_in(config, GraftConfig)
    if len(config["donor"]) > 1:
        # Only the study corrects several pairs as one family. Its sizes differ in settings alone,
        # but for the smallest, which has toy models.
        size = "smoke" if config["donor"][0].startswith("toy-") else "default"
        return shell_command(["study", "graft-lm", "--size", size], settings)
    models = (Yours(role, config[role][0]) for role in ("donor", "recipient"))
    return python_call("graft", *models, Yours("task", listed(config["task"])), **settings)
