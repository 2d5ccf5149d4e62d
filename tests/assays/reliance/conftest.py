import pytest

from nnassay.report import _drawing


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    """Figures take most of a small run's time, so only a test that asks for them draws them."""
    if "figures" not in request.fixturenames:
        drawn = _drawing.Drawn(dict.fromkeys(("pdf", "png"), b"a"))
        monkeypatch.setattr(_drawing, "draw", lambda *_: drawn)


@pytest.fixture
def figures():
    pass
