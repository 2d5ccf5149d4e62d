"""The settings of a gradient check."""

from typing import Literal

from nnassay._settings import ModelSettings, Named


class GradientsConfig(ModelSettings):
    """Only a factory's function is moved or cast. Without a device or dtype, its own stands."""

    autocast: Named[Literal["bfloat16", "float16"]] | None = None
