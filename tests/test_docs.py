"""The code of the manual, the README, the notebook and `examples/` runs as it is written.

A page's blocks run in order, in one folder and one namespace. A text block right after one is its
output: the words are equal, a number is within 2% or one unit of its last decimal place, and `...`
stands for anything. A shell block with no output is only parsed, unless all that it does is write
files with `cat` or `printf`.

A comment on the line before a block says that it is too dear to run by default:

    <!-- slow -->      it runs under `-m slow`
    <!-- download -->  it runs under `-m download`, as does one that names a model on the hub
    <!-- stored -->    it never runs

The findings that the last two kinds show must be rows of a stored run in `docs/results`.
"""

import csv
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import redirect_stderr, redirect_stdout, suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from unittest import mock

import planted_grafts
import pytest
import tiny
import torch
import typer.main

import nnassay
from nnassay.cli import app, main
from nnassay.studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
}
FENCE = re.compile(
    r"^(?:<!-- (?P<tier>slow|download|stored) -->\n)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```(?:\n\n```text\n(?P<shown>.*?)^```)?",
    re.S | re.M,
)
HUB_MODEL = re.compile(r"\b(?:openai-community|distilbert|HuggingFaceTB)/")
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
INTERVAL = re.compile(rf"(?P<estimate>{NUMBER})\s+\[(?P<low>{NUMBER}),\s+(?P<high>{NUMBER})\]")
FINDING = re.compile(
    r"^(?P<verdict>supported|refuted|inconclusive|invalid|estimate): (?P<claim>[\w-]+)"
    r"(?: \((?P<where>.*)\))?(?P<reason>(?:\n  .*)*)",
    re.M,
)
COMMANDS = typer.main.get_command(app).commands


def blocks(page, *languages):
    return [block for block in FENCE.finditer(PAGES[page]) if block["language"] in languages]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def tokens(text):
    """Where code is pasted is the reader's choice, so every script and line is the same word."""
    placeless = re.sub(r"[\w/.-]+\.py\b(:\d+)?", "script", text)
    return re.findall(rf"\.\.\.|{NUMBER}|\w+|\S", placeless)


def agrees(printed, shown):
    if not (re.fullmatch(NUMBER, printed) and re.fullmatch(NUMBER, shown)):
        return printed == shown
    real, written = (Decimal(each.replace(",", "")) for each in (printed, shown))
    last_place = Decimal(10) ** written.as_tuple().exponent if re.search("[.e]", shown) else 0
    return abs(real - written) <= max(last_place, abs(written) / 50)


def is_shown_by(printed, shown):
    words, ends = tokens(printed), {0}
    for expected in tokens(shown):
        if expected == "..." and ends:
            ends = set(range(min(ends), len(words) + 1))
        else:
            ends = {at + 1 for at in ends if at < len(words) and agrees(words[at], expected)}
    return len(words) in ends


@cache
def stored_findings():
    tables = (path.read_text(encoding="utf-8") for path in (ROOT / "docs/results").glob("*.csv"))
    rows = (row for table in tables for row in csv.DictReader(io.StringIO(table)))
    return [row for row in rows if {"claim", "verdict", "estimate", "low", "high"} <= row.keys()]


def is_stored(finding):
    """Whether a stored row has this finding's verdict, claim and place, and its first interval."""
    place = (part.split(" ", 1) for part in (finding["where"] or "").split(", ") if " " in part)
    labels = dict(place, claim=finding["claim"], verdict=finding["verdict"])
    interval = INTERVAL.search(finding["reason"])
    numbers = interval.groupdict() if interval else {}
    return any(
        all((row.get(key, value) or "estimate") == value for key, value in labels.items())
        and all(agrees(row[key], value) for key, value in numbers.items())
        for row in stored_findings()
    )


SHOWN = """\
supported: steers (direction toward)
  'vector' minus 'shuffled-labels' is 2.83 [2.52, 3.13] on 48 items, with an error of 1.2e-07.
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("\n  ", " ", True),
        ("2.83", "2.86", True),
        ("1.2e-07", "1.3e-07", True),
        ("2.83", "2.93", False),
        ("2.83", "-2.83", False),
        ("1.2e-07", "1.2e-06", False),
        ("48", "47", False),
        ("supported", "refuted", False),
        ("toward", "away", False),
        ("e-07.", "e-07. And more.", False),
    ],
)
def test_a_changed_verdict_or_number_is_not_what_was_shown(old, new, same):
    assert is_shown_by(SHOWN.replace(old, new), SHOWN) == same


def test_an_ellipsis_hides_text_but_lends_no_number_to_another_finding():
    printed = "refuted: a\n  is 0.10.\nsupported: b\n  is 0.50.\nsupported: b\n  is 0.90."
    assert is_shown_by(printed, "...\nsupported: b\n  is 0.90.")
    assert is_shown_by(printed, "refuted: a is ...")
    assert not is_shown_by(printed, "...\nsupported: b\n  is 0.10.\n...")
    assert not is_shown_by(printed, "supported: b\n...")


@pytest.mark.parametrize(
    ("old", "new"), [("0.93]", "0.99]"), ("supported", "refuted"), ("weak", "good")]
)
def test_a_changed_finding_is_not_a_stored_one(old, new, monkeypatch):
    row = {"claim": "helps", "stratum": "weak", "verdict": "supported"}
    row |= {"estimate": "0.8261", "low": "0.7466", "high": "0.9345"}
    monkeypatch.setitem(globals(), "stored_findings", lambda: [row])
    shown = "supported: helps (stratum weak)\n  'on' minus 'off' is 0.83\n  [0.75, 0.93], which"
    assert is_stored(FINDING.match(shown))
    assert not is_stored(FINDING.match(shown.replace(old, new)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def execute(code, names, name):
    """From a file, since a gradient's finding quotes its line and a run hashes its functions."""
    path = Path(f"{name}.py").resolve()
    path.write_text(code, encoding="utf-8")
    exec(compile(code, path, "exec"), names)


def commands(code):
    """Each command of a shell block, with its continued lines and its here-document."""
    whole = r"^.*<<'?(\w+)'?.*\n(?:.*\n)*?\1$|^(?:.*\\\n)*.+"
    return [each[0] for each in re.finditer(whole, code, re.M)]


def words_of(command):
    words = shlex.split(command.replace("\\\n", " ").split("\n")[0], comments=True)
    return words[1:] if words[:1] == ["scripts/run"] else words


def run_command(command):
    """nnassay and scripts run in this process, which saves importing torch each time."""
    match words_of(command):
        case ["pip", *_] | ["pytest", *_]:
            pass
        case ["nnassay", *_] as words:
            with mock.patch("sys.argv", words), suppress(SystemExit):
                main()
        case ["python", *words]:
            with mock.patch("sys.argv", words):
                runpy.run_path(words[0], run_name="__main__")
        case _:
            done = subprocess.run(["bash", "-c", command], capture_output=True, encoding="utf-8")
            assert done.returncode == 0, done.stderr
            print(done.stdout, end="")


def output_of(block, names):
    """What a terminal would show, less the progress and what libraries write to stderr."""
    shown = io.StringIO()
    with redirect_stdout(shown):
        if block["language"] == "python":
            execute(block["code"], names, f"block_{block.start()}")
        else:
            for command in commands(block["code"]):
                with redirect_stderr(shown if "nnassay" in words_of(command)[:1] else sys.stderr):
                    run_command(command)
    return re.sub(r"(?m)^\[\d+/\d+\] .*\n|^.*\d+%\|.*\n", "", shown.getvalue())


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


# The Python of these pages runs on tiny models under `slow`, and on real ones under `download`.
STAND_INS = {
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


def tier_of(block, page):
    """Python blocks share their names, so all those of a page have the tier of its dearest."""
    if block["language"] == "python" and block["tier"] != "stored":
        named = {each["tier"] for each in blocks(page, "python")}
        if page in STAND_INS or "download" in named:
            return "download"
        return "slow" if "slow" in named else "default"
    shown = block["shown"]
    needs_model = shown and HUB_MODEL.search(block["code"]) and not shown.startswith("Error:")
    return block["tier"] or ("download" if needs_model else "default")


def runnable(page):
    """The page's blocks that can be run, each with its tier."""
    return [
        (block, tier_of(block, page))
        for block in blocks(page, "python", "sh")
        if block["shown"]
        or block["language"] == "python"
        or all(each.startswith(("cat ", "printf ")) for each in commands(block["code"]))
    ]


MARKS = {"default": (), "slow": pytest.mark.slow, "download": pytest.mark.download}


@pytest.mark.parametrize(
    ("page", "tier"),
    [
        pytest.param(page, tier, marks=marks)
        for page in PAGES
        for tier, marks in MARKS.items()
        if any(its == tier for _, its in runnable(page))
    ],
)
def test_a_page_runs_and_prints_what_it_shows(page, tier):
    for folder in ("benchmarks", "docs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    if tier == "download" and page == "docs/reliance.md":
        run_command("python examples/lora_overrides.py lora-demo")
    names, from_python = {"__name__": "page"}, []
    # The default blocks run in every tier, since a dearer one may read their files.
    for block in (block for block, its in runnable(page) if its in (tier, "default")):
        printed = output_of(block, names)
        assert not block["shown"] or is_shown_by(printed, block["shown"]), printed
        from_python += [printed] if block["language"] == "python" else []
    if from_python and page in AFTER and page not in STAND_INS:
        assert AFTER[page](names, "".join(from_python)), from_python


@pytest.mark.slow
@pytest.mark.parametrize("page", STAND_INS)
def test_the_python_of_a_page_runs_on_stand_in_models(page, request):
    STAND_INS[page](request)
    names, everything = {"__name__": "page"}, ""
    for block in (each for each in blocks(page, "python") if each["tier"] != "stored"):
        printed = output_of(block, names)
        if block["shown"] and block["tier"] != "download":
            assert is_shown_by(printed, block["shown"]), printed
        everything += printed
    assert page not in AFTER or AFTER[page](names, everything), everything


@pytest.mark.parametrize("page", PAGES)
def test_the_findings_that_a_page_cannot_run_are_those_of_a_stored_run(page):
    for block, tier in runnable(page):
        is_command = block["language"] == "sh"
        if block["shown"] and (tier == "stored" or (is_command and tier == "download")):
            findings = list(FINDING.finditer(block["shown"]))
            assert findings or tier == "download", f"nothing can check {block['shown']}"
            assert [each[0] for each in findings if not is_stored(each)] == []


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_of_a_page_parse_and_its_scripts_exist(page):
    for block in blocks(page, "sh"):
        for words in map(words_of, commands(block["code"])):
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
    options = (one for each in COMMANDS.values() for one in each.params)
    flags = {flag for one in options for flag in (*one.opts, *one.secondary_opts)}
    assert set(re.findall(r"`(--[a-z-]+)", prose)) <= flags | {"--help", "--version"}
    paths = re.findall(r"\b(?:examples|benchmarks|tests|scripts)/[\w/.-]*\w", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def leads_somewhere(target, page):
    name, _, anchor = target.partition("#")
    path = (ROOT / page).parent / name if name else ROOT / page
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.M)
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    """The manual's builder reads no README, and lets a link to a missing table or figure pass."""
    targets = re.findall(r'(?:\]\(|src=")([^:)"]+)[)"]', FENCE.sub("", PAGES[page]))
    assert [each for each in targets if not leads_somewhere(each, page)] == []


@pytest.mark.parametrize("target", ["terms.md#no-such-term", "#no-such-term", "results/none.csv"])
def test_a_broken_link_is_found(target):
    assert not leads_somewhere(target, "docs/index.md")


def test_the_navigation_lists_every_page():
    config = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))
    listed = re.findall(r"[\w-]+\.md", str(config["project"]["nav"]))
    assert sorted(f"docs/{name}" for name in listed) == sorted(PAGES.keys() - {"README.md"})


def test_the_api_page_covers_exactly_the_public_names():
    named = re.findall(r"^::: nnassay\.(\S+)$", PAGES["docs/api.md"], re.M)
    assert sorted(named) == sorted(nnassay.__all__)


@pytest.mark.slow
def test_the_notebook_runs_and_prints_what_it_shows(capsys):
    notebook = (ROOT / "examples/tour.ipynb").read_text(encoding="utf-8")
    assert len(notebook) < 400_000 and not re.search(r"/(tmp|home|root|Users)/", notebook)
    cells = [cell for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    names = {"__name__": "notebook"}
    for number, cell in enumerate(cells):
        execute("".join(cell["source"]), names, f"cell_{number}")
        shown = "".join("".join(out["text"]) for out in cell["outputs"] if "text" in out)
        printed = capsys.readouterr().out
        assert is_shown_by(printed, shown), printed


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


@pytest.mark.slow
def test_the_optimizer_example_searches_each_arm_in_each_seed():
    result = short_example("optimizer")["result"]
    searched = result.evidence.query("split == 'select'").groupby(["arm", "seed"])["lr"].nunique()
    assert searched.tolist() == [5] * 10 and result.findings[0].verdict != "invalid"


def test_the_heads_example_finds_nothing_in_a_model_that_cannot_copy():
    stand_in("openai-community/gpt2", tiny.model("gpt2"), tiny.tokenizer())
    result = short_example("attention_heads")["result"]
    assert result.evidence.query("arm == 'random'")["draw"].nunique() == 19
    assert result.findings[0].verdict in ("refuted", "inconclusive")
