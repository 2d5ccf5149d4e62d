"""The first release's manual imported these two from here. They are now in `nnassay.maps`."""

import sys

from nnassay import maps

sys.modules[f"{__name__}._affine"] = sys.modules[f"{__name__}._moments"] = maps
