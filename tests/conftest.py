import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Only `HF_HUB_OFFLINE=0 pytest -m download` may reach the hub. Subprocesses inherit this.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["NNASSAY_CACHE_GB"] = "0"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)

# The search for doctests would import each helper once more, under another name. A custom operator
# that is registered twice leaves a dangling handle, and other_device.py changes torch for good.
collect_ignore = [
    path for path in Path(__file__).parent.rglob("*.py") if not path.name.startswith("test_")
]


def pytest_collection_finish():
    """The libraries' objects never die, and each full collection would walk through them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def toy():
    """A model with a planted task vector, and its tokenizer. Tests must not change it."""
    from nnassay.studies.graft_lm import _toy

    return _toy.planted("toy", code=20)


@pytest.fixture(scope="session")
def toy_files(toy, tmp_path_factory):
    """Folders for the toy and its rotated twin, and a file with their task."""
    import tiny

    from nnassay.studies.graft_lm import _toy

    home = tmp_path_factory.mktemp("toy")
    for name, model in (("donor", toy[0]), ("recipient", tiny.rotated(toy[0])[0])):
        model.save_pretrained(home / name)
        toy[1].save_pretrained(home / name)
    lines = [f"{item.input},{item.outputs[0]}\n" for item in _toy.task().items]
    (home / "past.csv").write_text("input,output\n" + "".join(lines))
    return home


@pytest.fixture(scope="session")
def toy_run(toy_files, tmp_path_factory):
    """The folder of a finished graft from the toy into its twin. Tests must not change it."""
    import nnassay

    out = tmp_path_factory.mktemp("run")
    models = (str(toy_files / name) for name in ("donor", "recipient"))
    nnassay.graft(*models, toy_files / "past.csv", shots=3, maps="ridge", out=out, progress=False)
    return out


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    """Figures take most of a small run's time, so only a test that asks for `figures` has them.

    A fixture of a wider scope is made before this one, and draws its own.
    """
    from nnassay.report import _drawing

    if "figures" not in request.fixturenames:
        drawn = _drawing.Drawn(dict.fromkeys(("pdf", "png"), b"a"))
        monkeypatch.setattr(_drawing, "draw", lambda *_: drawn)


@pytest.fixture
def figures():
    pass


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `nnassay` in this process, and returns its status, stdout and stderr."""
    from nnassay.cli import main

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["nnassay", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run
