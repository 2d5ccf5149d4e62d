"""What a graft of activations records about its inputs, and what each arm costs."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations import _weights
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._pair import Pair
from nnassay.assays.graft.activations._scan import scan
from nnassay.evidence import Arm, Role
from nnassay.runs import Manifest
from nnassay.sites import dtype_name


def manifest_for(
    assay: str, pair: Pair, design: Design, config: dict[str, Any], hashes: dict[str, str]
) -> Manifest:
    """`config` and `hashes` hold what the caller knows of the models."""
    networks = (pair.donor, pair.recipient)
    of_data, on_data = scan(pair)
    return Manifest(
        assay=assay,
        config={
            **config,
            **{f"{each.role}_site": asdict(each.tap.site) for each in networks},
            "metric": pair.metric.name,
            "unrelated": pair.unrelated is not None,
            "task_free": pair.strata.task_free is not None,
            "seen": pair.strata.seen_fit is not None,
            **pair.config.model_dump(mode="json"),
            "device": [str(each.device) for each in networks],
            "dtype": [dtype_name(each.dtype) for each in networks],
        },
        hashes=hashes | of_data,
        details={
            "arms": [arm.columns | {"about": arm.about} for arm in design.arms],
            "costs": [_cost(arm, pair) for arm in design.arms if _has_cost(arm)],
            "left out": design.left_out,
            "rank": design.rank,
            "layers": {each.role: list(each.taps) for each in networks},
            "splits": [
                {"stratum": stratum, "split": split, "items": len(items)}
                for stratum, split, items in pair.strata.parts()
            ],
        },
        notes=[*on_data, *_notes(pair, design)],
    )


def _has_cost(arm: Arm) -> bool:
    return arm.role == Role.TREATMENT or arm in (arms.ADAPTER_LABELS, arms.ADAPTER_DISTILLED)


def _cost(arm: Arm, pair: Pair) -> dict[str, Any]:
    config, width = pair.config, pair.recipient.tap.width
    needs_donor = arm in arms.MAPS or arm == arms.SUBSPACE
    changed = 0
    if arm in arms.WEIGHTS:
        copied = _weights.borrowed(arm, pair.donor, pair.recipient, config)
        own = dict(pair.recipient.bare.named_parameters(remove_duplicate=False))
        changed = sum(tensor.numel() for name, tensor in copied.items() if name in own)
    elif arm in arms.TRAINED:
        changed = (2 * width + 1) * config.adapter_width + width
    elif arm == arms.STEERING:
        changed = width
    # The strata take turns, so each fills half of the steps.
    shown = [(config.adapter_steps + turn) // 2 * config.batch_size for turn in (1, 0)]
    sizes = zip(pair.strata.fitting().values(), shown, strict=True)
    labelled = sum(min(len(items), config.adapter_items, most) for items, most in sizes)
    return {
        "arm": arm.name,
        "labelled items used": labelled if arm == arms.ADAPTER_LABELS else 0,
        "parameters changed or added": changed,
        "donor needed at test": "yes" if needs_donor else "no",
    }


def _notes(pair: Pair, design: Design) -> Iterator[str]:
    for network in (pair.donor, pair.recipient):
        tap = network.tap
        positions = " × ".join(map(str, tap.shape[:-1]))
        yield (
            f"The {network.role}'s state at '{tap.site.path}' was read as {tap.width} features, on "
            f"axis {tap.axes[1]}{f', at {positions} positions' if positions else ''}."
        )
    for stratum, splits in (("target", pair.strata.target), ("control", pair.strata.control)):
        yield (
            f"Of the {stratum} items, {len(splits.fit)} went to fit, {len(splits.select)} to "
            f"select and {len(splits.test)} to test"
            f"{f'; {splits.unused} went unused' if splits.unused else ''}."
        )
    for name, reason in design.left_out.items():
        yield f"Not applicable: {name}, as {reason}."
    if design.obstacle and pair.config.fast:
        yield f"The recipient ran whole for every arm, which is slower, as {design.obstacle}."
