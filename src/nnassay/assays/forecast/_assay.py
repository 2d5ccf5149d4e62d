"""Puts a forecast together: networks, manifest, claims, plan and measuring."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from nnassay._seeds import digest
from nnassay.assays.forecast._arms import BASELINE, SCHEMA, cell_name
from nnassay.assays.forecast._claims import calibration_claims, cell_claims, units_of
from nnassay.assays.forecast._config import ForecastConfig
from nnassay.assays.forecast._examples import Batch
from nnassay.assays.forecast._jobs import Start
from nnassay.assays.forecast._networks import (
    Model,
    Networks,
    drawn_networks,
    modules_of,
    own_networks,
)
from nnassay.assays.forecast._page import layout
from nnassay.runs import Job, Manifest, Needs, Output, Result, Runner, Stage
from nnassay.sites import (
    SharesCores,
    dtype_name,
    place_of,
    preserved,
    tensors_hash,
    unwrap,
    usable_device,
)
from nnassay.verdicts import Claim


@dataclass(frozen=True)
class _Measure(SharesCores):
    networks: Networks

    def __call__(self, job: Job, needs: Needs) -> Output:
        start = Start(self.networks, **job.params)
        if needs:
            return Output(list(start.measure(needs["forecast"].facts["rate"])))
        rate = start.rate()
        return Output(list(start.forecast(rate)), facts={"rate": rate})


# Leaving inference mode turns gradients on, which only the activations' slopes need.
@torch.inference_mode(False)
@torch.no_grad()
def run_forecast(
    batch: Batch,
    model: Model | None,
    config: ForecastConfig,
    runner: Runner,
    *,
    per_cell: bool,
) -> Result:
    modules = [] if model is None else modules_of(model, config)
    x, y = _tensors(batch, config, modules)
    with preserved():
        networks = own_networks(modules, config, x, y) if modules else drawn_networks(config, x, y)
    # A network that no rate suits is refused before the folder is made.
    Start(networks, *networks.cells[0], init=0).rate()
    return runner.run(
        _plan(networks),
        _Measure(networks),
        manifest=_manifest(networks, batch, modules),
        claims=list(_claims(networks, per_cell)),
        schema=SCHEMA,
        layout=layout,
    )


def _tensors(
    batch: Batch, config: ForecastConfig, modules: list[nn.Module]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The examples, by default on the model's own device and in its dtype."""
    at, own = place_of(modules[0]) if modules else (None, torch.float32)
    device = usable_device(config.device or (None if at is None else str(at)))
    dtype = getattr(torch, config.dtype) if config.dtype else own
    return torch.as_tensor(batch.x).to(device, dtype), torch.as_tensor(batch.y).to(device, dtype)


def _plan(networks: Networks) -> list[Stage]:
    """Every forecast is stored before any truth is measured."""
    forecasts, truths = [], []
    for (depth, width), init in product(networks.cells, range(networks.config.inits)):
        key = f"{depth:04}-{width:07}-{init:04}"
        title = f"{cell_name(depth, width)}, initialization {init}"
        params = {"depth": depth, "width": width, "init": init}
        forecasts.append(Job(f"forecast-{key}", title, params))
        truths.append(Job(f"truth-{key}", title, params, needs={"forecast": forecasts[-1]}))
    return [Stage("forecast", forecasts), *[Stage("measure", truths)] * networks.config.measure]


def _claims(networks: Networks, per_cell: bool) -> Iterator[Claim]:
    config = networks.config
    for depth, width in networks.cells if per_cell else ():
        yield from cell_claims(depth, width, config)
    if config.measure:
        predictors = [f"{name}_gap" for name in config.predictors]
        yield from calibration_claims(
            predictors, BASELINE.name, cells=len(networks.cells), units=units_of(config)
        )


def _manifest(networks: Networks, batch: Batch, modules: list[nn.Module]) -> Manifest:
    x, config = networks.x, networks.config
    settings = config.model_dump(mode="json", exclude={"activation", "bias"} if modules else None)
    hashes = {"data": tensors_hash({"x": x, "y": networks.y})}
    notes = list(batch.notes)
    if modules:
        weights = {f"{i} {k}": v for i, m in enumerate(modules) for k, v in m.state_dict().items()}
        hashes["model"] = digest(tensors_hash(weights), _activations(networks))
    if any(isinstance(each, nn.Dropout) and each.p for m in modules for each in m.modules()):
        notes.append("Dropout was off, as the forecast is of deterministic descent.")
    if config.inits == 1:
        notes.append("There is one initialization, so the findings hold for it only.")
    return Manifest(
        assay="forecast",
        config={"data": batch.name, "model": type(unwrap(modules[0])).__name__ if modules else None}
        | settings
        | {
            "examples": len(x),
            "device": str(x.device),
            "dtype": dtype_name(x.dtype),
        },
        hashes=hashes,
        notes=notes,
    )


def _activations(networks: Networks) -> list[str]:
    """The code and the submodules of each activation, which the weights' hash does not cover."""
    return [str(activation) for activation in networks.own[0].activations]
