"""Strikes each command that runs jobs with each fault, on a small input.

    OMP_NUM_THREADS=1 python benchmarks/faults.py [COMMAND ...]

Prints one JSON line for each command, and stops at the first fault that loses a finished job or
changes a verdict. tests/drills.py says what is checked. It forks, so it needs Linux.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from drills import Drill, nnassay_command


def graft(home: Path) -> list[object]:
    from nnassay.studies.graft_lm import _toy

    for name, code in (("donor", 20), ("recipient", 16)):
        for part in _toy.planted(name, code=code):
            part.save_pretrained(home / name)
    pairs = [f"{item.input},{item.outputs[0]}\n" for item in _toy.task().items]
    (home / "past.csv").write_text("input,output\n" + "".join(pairs))
    models = ["--donor", home / "donor", "--recipient", home / "recipient"]
    return ["graft", *models, "--task", home / "past.csv", "--shots", 3]


def audit(home: Path) -> list[object]:
    sizes = ["--depth", 1, "--width", 8, "--epochs", 2, "--seeds", 2]
    return ["audit", "--data", _examples(home), "--rule", "dfa", *sizes]


def forecast(home: Path) -> list[object]:
    sizes = ["--width", 8, "--inits", 4, "--draws", 2, "--steps", 12, "--observed", 4]
    return ["forecast", "--data", _examples(home), *sizes]


def reliance(home: Path) -> list[object]:
    import peft
    import tiny

    tiny.model("llama").save_pretrained(home / "base")
    tiny.tokenizer().save_pretrained(home / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.model("llama"), config).save_pretrained(home / "lora")
    given = ["--model", home / "base", "--adapter", home / "lora"]
    return ["reliance", *given, "--task", "morph", "--task", "antonym", "--max-test", 24]


def _examples(home: Path) -> Path:
    x = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)
    np.savez(home / "examples.npz", x=x, y=(x[:, 0] * x[:, 1] > 0).astype(int))
    return home / "examples.npz"


def main(names: list[str]) -> None:
    commands = {each.__name__: each for each in (graft, audit, forecast, reliance)}
    for name in names or [*commands, "study floating-point"]:
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch)
            words = commands[name](home) if name in commands else [*name.split(), "--size=smoke"]
            with contextlib.redirect_stdout(sys.stderr):
                drill = Drill(nnassay_command(*words), home)
            seen = {
                "SIGKILL": drill.kill(20),
                "Ctrl-C": drill.interrupt(4),
                "full disk": drill.fill_disk(4),
                "damaged evidence": drill.damage(),
                "second writer": drill.two_writers(2),
            }
        print(json.dumps({"command": name, "jobs": drill.jobs, **seen}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
