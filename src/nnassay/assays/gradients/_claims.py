"""The settings of a gradient check, and the claim that it makes of each tensor."""

from typing import Literal

from nnassay._settings import ModelSettings, Named
from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Claim

CLAIM = "gradient-correct"
SCHEMA = schema(
    tensor=str,
    error=float,
    tolerance=float,
    entry=str,
    autograd=float,
    true=float,
    operation=str,
    source=str,
    cause=str,
    note=str,
)
ARM = Arm("autograd", Role.TREATMENT, "the gradient that PyTorch returns")
METRIC = "error over tolerance"


class GradientsConfig(ModelSettings):
    """Only a factory's function is moved or cast. Without a device or dtype, its own stands."""

    autocast: Named[Literal["bfloat16", "float16"]] | None = None


def claim_for(tensor: str) -> Claim:
    named = {"tensor": tensor}
    return Claim(
        name=CLAIM, kind="exact", arm=ARM.name, metric=METRIC, where=named, scope=named, margin=1
    )
