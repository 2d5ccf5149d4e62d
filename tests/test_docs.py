"""The code of the manual, the README, the notebook and `examples/` runs as it is written.

A page's Python blocks run in order, in one namespace. A text block right after one is what it
prints, apart from the digits and the line breaks; a line of `...` stands for any output.
"""

import json
import re
import runpy
import shlex
from pathlib import Path

import planted_grafts
import pytest
import tiny
import torch
import typer.main

import nnassay
from nnassay.cli import app
from nnassay.studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
}
FENCE = re.compile(
    r"^( *)```(?P<language>\w*)\n(?P<code>.*?)^\1```(?:\n\n```text\n(?P<shown>.*?)^```)?",
    re.S | re.M,
)
VERDICT = re.compile(r"^(?:supported|refuted|inconclusive|invalid): .*", re.M)
COMMANDS = typer.main.get_command(app).commands


def blocks(page, language):
    return [block for block in FENCE.finditer(PAGES[page]) if block["language"] == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def execute(code, names, name):
    """From a file, since a gradient's finding quotes its line and a run hashes its functions."""
    path = Path(f"{name}.py").resolve()
    path.write_text(code, encoding="utf-8")
    exec(compile(code, path, "exec"), names)


def is_shown_by(printed, shown):
    def plain(text):
        return re.sub(r"\w+\.py|-?\d[\d.,e-]*\d|-?\d", "#", " ".join(text.split()))

    parts = re.split(r"^\.\.\.$", shown, flags=re.M)
    return re.fullmatch(".*".join(re.escape(plain(part)) for part in parts), plain(printed))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stand_in(hub_name, model, tokenizer):
    """transformers prefers a folder of that name to the hub, so the page's code needs no change."""
    model.save_pretrained(hub_name)
    tokenizer.save_pretrained(hub_name)


def before_graft(request):
    model, tokenizer = request.getfixturevalue("toy")
    stand_in("openai-community/gpt2", model, tokenizer)
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.rotated(model)[0], tokenizer)


def before_reliance(request):
    stand_in("openai-community/gpt2", tiny.model("gpt2"), tiny.tokenizer())
    runpy.run_path(str(ROOT / "examples/lora_overrides.py"))["main"](Path("lora-demo"))


def before_steer(request):
    stand_in("openai-community/gpt2", tiny.model("gpt2"), tiny.tokenizer())


BEFORE = {
    "docs/graft.md": before_graft,
    "docs/reliance.md": before_reliance,
    "docs/steer.md": before_steer,
}

# What a page's prose says of its code, beyond the output that it shows.
AFTER = {
    "docs/audit.md": lambda names, printed: (
        {finding.where["rule"] for finding in names["result"].findings} == {"bp", "sign-of-error"}
    ),
    "docs/forecast.md": lambda names, printed: (
        names["calibrated"].findings[0].claim == "beats-baseline"
    ),
    "docs/graft.md": lambda names, printed: "bake -> baked" in printed,
    "docs/graft-activations.md": lambda names, printed: (
        planted_grafts.verdict(names["result"], "rescues") == "supported"
        and agrees_with_the_stored_graft(names["logits"].argmax(-1) == names["labels"])
    ),
    "docs/reliance.md": lambda names, printed: (
        "supported: interface-fails (stratum moved)" in printed
        and "disagree on the head 'recall'" in printed
    ),
    "docs/steer.md": lambda names, printed: printed.startswith("The film was"),
    "docs/study-floating-point.md": lambda names, printed: (
        printed == "[10.0, 20.0, 30.0] [-1.0, 0.0, 500.0]\n"
    ),
}


def agrees_with_the_stored_graft(right):
    """The run scored 500 of these 898 images."""
    stored = planted_grafts.levels(nnassay.load("runs/graft"))["procrustes-task-free"]
    return right[1::2].float().mean() == pytest.approx(stored, abs=0.05)


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_of_a_page_runs_and_prints_what_is_shown(page, request, capsys):
    if page in BEFORE:
        BEFORE[page](request)
    names, everything = {"__name__": "page"}, ""
    for number, block in enumerate(blocks(page, "python")):
        capsys.readouterr()
        execute(block["code"], names, f"block_{number}")
        printed = capsys.readouterr().out
        assert not block["shown"] or is_shown_by(printed, block["shown"]), printed
        everything += printed
    assert page not in AFTER or AFTER[page](names, everything), everything


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_of_a_page_parse_and_its_scripts_exist(page):
    for block in blocks(page, "sh"):
        for line in block["code"].replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "python" in words and (script := words[words.index("python") + 1]) != "-m":
                assert (ROOT / script).is_file()
            if "nnassay" in words:
                name, *flags = words[words.index("nnassay") + 1 :]
                if name not in ("--help", "--version") and "--help" not in flags:
                    given = COMMANDS[name].make_context(name, flags).params
                    assert name != "study" or given["name"] in STUDIES


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_real_flags_and_files_and_hides_no_code(page):
    assert {block["language"] for block in FENCE.finditer(PAGES[page])} <= {
        *("python", "sh", "text", "toml", "json")
    }
    prose = FENCE.sub("", PAGES[page])
    assert "```" not in prose
    flags = {flag for each in COMMANDS.values() for one in each.params for flag in one.opts}
    assert set(re.findall(r"`(--[a-z-]+)", prose)) <= flags | {"--help", "--version"}
    paths = re.findall(r"\b(?:examples|benchmarks|tests|scripts)/[\w/.-]*\w", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_page_covers_exactly_the_public_names():
    named = re.findall(r"^::: nnassay\.(\S+)$", PAGES["docs/api.md"], re.M)
    assert sorted(named) == sorted(nnassay.__all__)


def test_the_notebook_runs_and_gives_the_verdicts_that_it_shows(capsys):
    notebook = (ROOT / "examples/tour.ipynb").read_text(encoding="utf-8")
    assert len(notebook) < 400_000 and not re.search(r"/(tmp|home|root|Users)/", notebook)
    cells = [cell for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    names = {"__name__": "notebook"}
    for number, cell in enumerate(cells):
        execute("".join(cell["source"]), names, f"cell_{number}")
        shown = "".join("".join(out["text"]) for out in cell["outputs"] if "text" in out)
        assert VERDICT.findall(capsys.readouterr().out) == VERDICT.findall(shown)


@pytest.mark.slow
def test_the_image_example():
    result = short_example("graft_images")["result"]
    target = planted_grafts.levels(result)
    assert target["recipient"] == 0 and min(target["donor"], target["adapter-labels"]) > 0.8
    assert planted_grafts.verdict(result, "transfers") == "refuted"


@pytest.mark.slow
def test_the_lora_example_trains_an_adapter_that_the_assay_can_test(request):
    before_reliance(request)
    tasks = [f"lora-demo/{name}.csv" for name in ("past", "capitals", "counting")]
    options = {"adapter": "lora-demo/adapter", "template": "{input} {output}", "max_test": 50}
    result = nnassay.reliance("openai-community/gpt2", tasks, progress=False, **options)
    assert [each.verdict == "invalid" for each in result.findings] == [False] * 6


def short_example(name):
    path = ROOT / f"examples/{name}.py"
    text = path.read_text(encoding="utf-8")
    assert len(text.splitlines()) < 40 and "nnassay." in text and "from nnassay" not in text
    return runpy.run_path(str(path))


def test_the_pruning_example():
    names = short_example("pruning")
    assert names["result"].findings[0].verdict == "supported"
    kept = torch.cat([mask.flatten() for mask in names["keep_top"](torch.abs).values()])
    assert kept.float().mean() == pytest.approx(0.2, abs=0.001)


def test_the_optimizer_example_searches_each_arm_in_each_seed():
    result = short_example("optimizer")["result"]
    searched = result.evidence.query("split == 'select'").groupby(["arm", "seed"])["lr"].nunique()
    assert searched.tolist() == [5] * 10 and result.findings[0].verdict != "invalid"


def test_the_heads_example_finds_nothing_in_a_model_that_cannot_copy():
    stand_in("openai-community/gpt2", tiny.model("gpt2"), tiny.tokenizer())
    result = short_example("attention_heads")["result"]
    assert result.evidence.query("arm == 'random'")["draw"].nunique() == 19
    assert result.findings[0].verdict in ("refuted", "inconclusive")
