"""Times nnassay against the script that a user would write, within one run.

    python benchmarks/run.py [NAME ...]

Prints one JSON line for each comparison. `ratio` is the baseline's time over ours. All run on
one thread, unless they or OMP_NUM_THREADS say otherwise. With no name, all but `gpu` run.
A benchmark installs the tools that it is timed against apart, as peers.py says.
"""

import argparse
import ast
import json
import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

GPU = "gpu"


def files_with(function: str) -> dict[str, str]:
    """The files beside this one that define the function, each with its docstring's first line."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        tree = ast.parse(path.read_bytes())
        if any(isinstance(each, ast.FunctionDef) and each.name == function for each in tree.body):
            found[path.stem] = (ast.get_docstring(tree) or "").partition("\n")[0]
    return found


def _listing(benchmarks: dict[str, str]) -> str:
    apart = {
        f"{name}.py": about
        for name, about in files_with("main").items()
        if name != "run" and not name.endswith(("_script", "_scripts"))
    }
    sections = {"benchmarks:": benchmarks, "other measurements, each a script:": apart}
    return "\n\n".join(
        "\n".join([title, *(f"  {name}\n      {about}" for name, about in own.items())])
        for title, own in sections.items()
    )


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    benchmarks = files_with("comparisons")
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=_listing(benchmarks),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a benchmark from the list below")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="for gpu; by default cuda")
    parser.add_argument("--tiny", action="store_true", help="for gpu: a toy model, to try it out")
    given = parser.parse_args()
    names = given.names or [name for name in benchmarks if name != GPU]
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark {', '.join(unknown)}; use {', '.join(benchmarks)}")
    if names != [GPU] and (given.device or given.tiny):
        parser.error("--device and --tiny are for gpu alone, as in: run.py gpu --device cpu --tiny")
    if len(names) > 1:
        # A process's peak memory never falls, and its children inherit it.
        failed = [n for n in names if subprocess.run([sys.executable, __file__, n]).returncode]
        sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)
    options = {}
    if names == [GPU]:
        options = {"name": given.device or "cuda", "tiny": given.tiny}
    else:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    for comparison in import_module(names[0]).comparisons(**options):
        print(json.dumps({"benchmark": names[0], **comparison, "cpu": _processor()}), flush=True)


if __name__ == "__main__":
    main()
