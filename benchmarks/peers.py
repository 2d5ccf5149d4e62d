"""The layer sweep beside nnsight and TransformerLens, and the hook loop in the same run.

The peers go into an environment of their own, with the versions of torch and transformers that
nnassay is running on. NNASSAY_PEERS_VENV picks its folder (default: .venv/peers).
"""

import os
import subprocess
import sys
import venv
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import sweep

PEERS = {"nnsight": ("nnsight", "0.8.1"), "TransformerLens": ("transformer-lens", "4.3.0")}


def comparisons() -> Iterator[dict[str, Any]]:
    baselines = {f"{name} {release}": package for name, (package, release) in PEERS.items()}
    return sweep.against(baselines | sweep.HOOK_LOOP, _environment())


def _environment() -> Path:
    """Its interpreter. pip leaves alone what is already there."""
    folder = Path(os.environ.get("NNASSAY_PEERS_VENV", Path(__file__).parents[1] / ".venv/peers"))
    python = folder / "bin/python"
    if not (folder / "bin/pip").exists():
        print(f"Installing {' and '.join(PEERS)} into {folder}.", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
    # Without its label, such as +cpu, a version takes whichever build pip's indexes offer.
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    peers = [f"{package}=={release}" for package, release in PEERS.values()]
    for packages in (shared, shared + peers):
        command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *packages]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return python
