"""Sets a forecast up: its examples and networks, its manifest, claims and plan."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed, digest
from nnassay.assays.forecast._claims import (
    BASELINE,
    SCHEMA,
    calibration_claims,
    cell_claims,
    cell_name,
    units_of,
)
from nnassay.assays.forecast._config import GAUSSIAN, ForecastConfig
from nnassay.assays.forecast._measure import Initialization, Networks, forecast_job, measure_job
from nnassay.assays.forecast._page import layout
from nnassay.data import DataSet, Examples
from nnassay.data.examples import data_set_from
from nnassay.runs import Dispatcher, Job, Manifest, Result, Runner, Stage
from nnassay.sites import (
    check_dtype,
    dtype_name,
    place_of,
    preserved,
    tensors_hash,
    unwrap,
    usable_device,
    weights_hash,
)
from nnassay.training import MlpState, built_by, fingerprint, read_mlp, spread
from nnassay.verdicts import Claim

Model = nn.Module | Callable[[], nn.Module]

MAX_NUMBERS = 200_000_000
"""Of a network's weights, and of its activations over all examples."""

_EXAMPLES_OF_A_DATA_SET = 2000


# Leaving inference mode turns gradients on, which only the activations' slopes need.
@torch.inference_mode(False)
@torch.no_grad()
def run_forecast(
    data: Any, model: Model | None, config: ForecastConfig, runner: Runner, calibration_only: bool
) -> Result:
    name, examples, notes = _examples(data, config)
    modules = [] if model is None else _modules(model, config)
    at, kind = place_of(modules[0]) if modules else (None, torch.float32)
    device = usable_device(config.device or (None if at is None else str(at)))
    check_dtype(device, config.dtype)
    dtype = getattr(torch, config.dtype) if config.dtype else kind
    x, y = (torch.as_tensor(each).to(dtype).to(device) for each in examples)
    if modules:
        with preserved():
            networks = _own_networks(modules, config, x, y)
    else:
        networks = Networks(config, x.flatten(1), y)
        _check_size(len(x), [x[0].numel(), *[config.widths[-1]] * config.depths[-1], y.shape[1]])
    # A network that no rate suits is refused before the folder is made.
    Initialization(networks, *networks.cells[0], init=0).rate()
    return runner.run(
        _plan(networks),
        Dispatcher(networks),
        manifest=_manifest(networks, name, modules, notes),
        claims=list(_claims(networks, calibration_only)),
        schema=SCHEMA,
        layout=layout,
    )


def _plan(networks: Networks) -> list[Stage]:
    """Every forecast is stored before any truth is measured."""
    forecasts, truths = [], []
    for (depth, width), init in product(networks.cells, range(networks.config.inits)):
        key = f"{depth:04}-{width:07}-{init:04}"
        title = f"{cell_name(depth, width)}, initialization {init}"
        params = {"depth": depth, "width": width, "init": init}
        forecasts.append(Job(f"forecast-{key}", title, params, do=forecast_job))
        needs = {"forecast": forecasts[-1]}
        truths.append(Job(f"truth-{key}", title, params, needs=needs, do=measure_job))
    measuring = [Stage("measure", truths)] if networks.config.measure else []
    return [Stage("forecast", forecasts), *measuring]


def _claims(networks: Networks, calibration_only: bool) -> Iterator[Claim]:
    config = networks.config
    for depth, width in () if calibration_only else networks.cells:
        yield from cell_claims(depth, width, config)
    if config.measure:
        predictors = [f"{name}_gap" for name in config.predictors]
        yield from calibration_claims(
            predictors, BASELINE.name, cells=len(networks.cells), units=units_of(config)
        )


def _manifest(
    networks: Networks, data: str, modules: list[nn.Module], notes: list[str]
) -> Manifest:
    x, config = networks.x, networks.config
    settings = config.model_dump(mode="json", exclude={"activation", "bias"} if modules else None)
    hashes = {"data": tensors_hash({"x": x, "y": networks.y})}
    if modules:
        weights = {f"{i} {k}": v for i, m in enumerate(modules) for k, v in m.state_dict().items()}
        hashes["model"] = digest(tensors_hash(weights), list(map(str, networks.own[0].activations)))
    if any(isinstance(each, nn.Dropout) and each.p for m in modules for each in m.modules()):
        notes.append("Dropout was off, as the forecast is of deterministic descent.")
    if config.inits == 1:
        notes.append("There is one initialization, so the findings hold for it only.")
    return Manifest(
        assay="forecast",
        config={"data": data, "model": type(unwrap(modules[0])).__name__ if modules else None}
        | settings
        | {"examples": len(x), "device": str(x.device), "dtype": dtype_name(x.dtype)},
        hashes=hashes,
        probes={"model": fingerprint(_probed(networks))} if modules else {},
        notes=notes,
    )


def _probed(networks: Networks) -> Iterator[Tensor]:
    """Each layer's slopes and the outputs, of all the user's networks on a few examples."""
    few = spread(len(networks.x))
    states = [MlpState(mlp, networks.x[few], networks.y[few]) for mlp in networks.own]
    return map(torch.cat, zip(*([*each.slopes, each.residual] for each in states), strict=True))


def _examples(data: Any, config: ForecastConfig) -> tuple[str, Examples, list[str]]:
    """The data's name, floating-point inputs with targets of shape (n, outputs), and notes."""
    most = _EXAMPLES_OF_A_DATA_SET
    if isinstance(data, str):
        rng = np.random.default_rng(derive_seed(str(config.seed), "gaussian data"))
        data = DataSet(
            GAUSSIAN, Examples(rng.normal(size=(64, 16)), rng.normal(size=(64, 4))), None, ()
        )
    elif callable(data):
        raise InputError(
            f"The data is a {type(data).__name__}. Give (x, y), a Dataset, a DataLoader, or a "
            "data set's name or path; a model goes second."
        )
    elif not isinstance(data, DataSet):
        data = data_set_from(data, None, config.seed, regression=True)
        most = len(data.train.x)
    (x, y), notes = data.train, list(data.notes)
    if len(x) < (least := config.examples or 2):
        raise InputError(f"{data.name} has {len(x):,} example(s), and {least:,} are needed.")
    if (wanted := config.examples or most) < len(x):
        notes.append(f"{wanted:,} of {len(x):,} examples were drawn; `examples` sets how many.")
        rng = np.random.default_rng(derive_seed(config.seed, "examples"))
        chosen = np.sort(rng.choice(len(x), wanted, replace=False))
        x, y = x[chosen], y[chosen]
    if x.dtype.kind != "f":
        x = x.astype(np.float32)
        x = (x - x.mean()) / (x.std() or 1)
        notes.append("The inputs are integers, and were scaled to mean 0 and variance 1.")
    if data.classes:
        y = (y[:, None] == np.arange(len(data.classes))).astype(np.float32)
        notes.append(f"The targets are one-hot rows of {len(data.classes)} classes.")
    return data.name, Examples(x[:, None] if x.ndim == 1 else x, y), notes


def _modules(model: Model, config: ForecastConfig) -> list[nn.Module]:
    """The module itself, or what the factory makes under each initialization's seed."""
    if isinstance(model, nn.Module):
        if "inits" in config.model_fields_set and config.inits > 1:
            raise InputError("A module is one initialization. Give a function that makes it.")
        return [model]
    seeds = (derive_seed(config.seed, "weights", init) for init in range(config.inits))
    made = [built_by(model, seed, "The model's factory") for seed in seeds]
    # The interval would claim to cover initializations, and cover only the feedback draws.
    if made[0].state_dict() and len(set(map(weights_hash, made))) < len(made):
        raise InputError(
            "The factory gave the same weights twice, so the initializations are no replicates. "
            "Let it build a new model and set no seed, or give the module itself."
        )
    return made


def _own_networks(
    modules: Sequence[nn.Module], config: ForecastConfig, x: Tensor, y: Tensor
) -> Networks:
    """Their cell is their number of hidden layers, and the widest of those."""
    mlp, inputs = read_mlp(modules[0], x)
    own = [mlp, *(read_mlp(module, x[:8])[0] for module in modules[1:])]
    shapes = {tuple(len(layer.weight) for layer in each.layers) for each in own}
    if len(shapes) > 1:
        raise InputError("The factory made networks of several shapes. Make it build one shape.")
    *hidden, outputs = shapes.pop()
    if outputs != y.shape[1]:
        raise InputError(
            f"The model has {outputs} output(s), and the data has {y.shape[1]} classes or targets. "
            f"Match them; floating-point targets of shape (n, {outputs}) are used as they are."
        )
    _check_size(len(x), [inputs.shape[1], *hidden, outputs])
    for init, each in enumerate(own):
        fix = "Let its activations take any number of them."
        with blamed_on("The model", fix, when="on all examples", but=torch.OutOfMemoryError):
            finite = MlpState(each, inputs, y).residual.isfinite().all(dim=1)
        if not finite.all():
            raise InputError(
                f"The model's output on example {int(finite.byte().argmin())} is NaN or infinite"
                f"{f' at initialization {init}' if len(own) > 1 else ''}, before any training. "
                "Check its weights and activations, and the scale of the inputs."
            )
    shape = {"depths": (len(hidden),), "widths": (max(hidden),), "inits": len(own)}
    return Networks(config.model_copy(update=shape), inputs, y, own)


def _check_size(examples: int, sizes: Sequence[int]) -> None:
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
    for count, what in ((weights, "weights"), (examples * sum(sizes[1:]), "activations")):
        if count > MAX_NUMBERS:
            raise InputError(
                f"The largest network has {count:,} {what} on {examples:,} examples, and the limit "
                f"is {MAX_NUMBERS:,}. Use a smaller network, or fewer examples."
            )
