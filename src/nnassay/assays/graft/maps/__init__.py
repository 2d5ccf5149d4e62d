"""Maps from a donor's states to a recipient's. To add one, write a file and list it in `KINDS`."""

from collections.abc import Callable

from nnassay.assays.graft.maps._affine import AffineMap
from nnassay.assays.graft.maps._cca import cca
from nnassay.assays.graft.maps._identity import identity
from nnassay.assays.graft.maps._moments import Moments, Spread
from nnassay.assays.graft.maps._procrustes import procrustes
from nnassay.assays.graft.maps._ridge import ridge
from nnassay.assays.graft.maps._rows import Paired, States
from nnassay.assays.graft.maps._streamed import Streamed

KINDS: dict[str, Callable[[Moments], AffineMap]] = {
    "ridge": ridge,
    "procrustes": procrustes,
    "cca": cca,
    "identity": identity,
}

__all__ = ["KINDS", "AffineMap", "Moments", "Paired", "Spread", "States", "Streamed"]
