"""Installs the tools that nnassay is timed against, each in an environment of its own.

    python benchmarks/peers.py

A benchmark also does so on first use. An environment holds only what its tool needs beyond the
packages that nnassay is running on, so both sides have the same torch. NNASSAY_PEERS_VENV picks
the folder for them (default: .venv/peers).
"""

import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

RELEASES = {"nnsight": "0.8.1", "transformer-lens": "4.3.0", "steering-vectors": "0.12.2"}

Scripts = Mapping[str, Callable[[Any], Any]]
"""Baselines by name. Each takes the work to do, and returns its results and times."""


def scripts(file: str, *tools: str) -> Scripts:
    """A script beside this file with each tool: in the tool's environment, or else in ours."""
    return {f"{tool} {RELEASES.get(tool, '')}".strip(): partial(_run, file, tool) for tool in tools}


def _run(file: str, tool: str, given: Any) -> Any:
    python = _environment(tool) / "bin/python" if tool in RELEASES else sys.executable
    command = [python, Path(__file__).with_name(file), tool]
    done = subprocess.run(
        command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def _environment(tool: str) -> Path:
    home = os.environ.get("NNASSAY_PEERS_VENV", Path(__file__).parents[1] / ".venv/peers")
    folder = Path(home, f"{tool}-{RELEASES[tool]}")
    if not (installed := folder / "installed").exists():
        print(f"Installing {tool} into {folder}.", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, f"{tool}=={RELEASES[tool]}"], stdout=sys.stderr, check=True)
        installed.touch()
    return folder


def main() -> None:
    for tool in RELEASES:
        print(_environment(tool) / "bin/python")


if __name__ == "__main__":
    main()
