import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tables
import tiny
import torch
import transformers


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def faulty(toy_files, tmp_path_factory):
    home = tmp_path_factory.mktemp("faulty")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 600}
    models = {
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**small)),
        "short": tiny.model(n_positions=16),
        "narrow": tiny.model(hidden_size=16),
        "headless": tiny.model("llama").model,
        "pickled": tiny.model(),
    }
    for name, model in models.items():
        model.save_pretrained(home / name)
        tiny.tokenizer().save_pretrained(home / name)
    (home / "pickled/model.safetensors").unlink()
    torch.save(models["pickled"].state_dict(), home / "pickled/pytorch_model.bin")
    tiny.model().save_pretrained(home / "wordless")
    (home / "small.csv").write_text("input,output\na,b\nc,d\n")
    (home / "columns.csv").write_text("input,result,note\na,b,c\n")
    (home / "typo.toml").write_text("shot = 3\n")
    (home / "few.toml").write_text("draws = 5\n")
    (home / "broken.toml").write_text("shots =\n")
    return home


def graft_words(toy_files, out, changes=()):
    flags = {
        "--donor": toy_files / "donor",
        "--recipient": toy_files / "recipient",
        "--task": toy_files / "past.csv",
        "--shots": 3,
        "--map": "ridge",
        "--out": out,
    } | dict(changes)
    return ["graft", *(word for pair in flags.items() for word in pair)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"--donor": "nobody/nothing"}, "Cannot load the model 'nobody/nothing'"),
        ({"--donor": "./nowhere"}, "No model folder"),
        ({"--donor": "."}, "no config.json"),
        ({"--recipient": "bert"}, "encoder-only"),
        ({"--recipient": "short"}, "context of short holds 16"),
        ({"--recipient": "headless"}, "lacks 1 of the language model's weights"),
        ({"--recipient": "pickled"}, "safetensors"),
        ({"--recipient": "wordless"}, "tokenizer"),
        ({"--recipient": "narrow", "--map": "identity"}, "equal widths"),
        ({"--task": "morf"}, "built-in tasks are add-three, antonym, capital, morph, sentiment"),
        ({"--task": "small.csv"}, "too small to split"),
        ({"--task": "columns.csv"}, "no column 'output'"),
        ({"--task": "bert"}, "bert is a folder"),
        ({"--donor-layer": 2}, "has layers 0 to 1"),
        ({"--recipient-layer": -1}, "out of range"),
        ({"--template": "{output} {input}"}, "{input} and then {output}"),
        ({"--dtype": "int8"}, "'float32'"),
        ({"--device": "abacus"}, "--device cpu"),
        ({"--workers": 0}, "0 workers"),
        ({"--require": "transfer"}, "Use transfers or own-vector-works"),
        ({"--config": "typo.toml"}, "no setting 'shot'. Use shots"),
        ({"--config": "few.toml"}, "19"),
        ({"--config": "broken.toml"}, "not valid TOML"),
        ({"--out": "bert"}, "is not empty"),
        ({"--out": "small.csv/run"}, "is a file"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(
    command, toy_files, faulty, monkeypatch, changes, message
):
    monkeypatch.chdir(faulty)
    before = contents(faulty)
    status, out, err = command(*graft_words(toy_files, "run", changes))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert contents(faulty) == before and not (faulty / "run").exists()


@pytest.mark.usefixtures("figures")
def test_the_same_command_redoes_nothing(command, toy_files, toy_run, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    before = contents(run)
    status, out, err = command(*graft_words(toy_files, run, {"--require": "transfers"}))
    assert status == 0 and "23 of 23 jobs are done" in err
    assert out.startswith("supported: transfers (donor ")
    assert contents(run) == before


@pytest.mark.parametrize("change", ["seed", "data of the task", "weights of the donor"])
def test_another_run_on_the_same_folder_is_refused(command, toy_files, toy_run, tmp_path, change):
    """The stored hashes are altered, since the inputs are shared with other tests."""
    run = shutil.copytree(toy_run, tmp_path / "run")
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["hashes"] |= {key: "0" for key in manifest["hashes"] if key.startswith(change)}
    (run / "manifest.json").write_text(json.dumps(manifest))
    before = contents(run)
    status, _, err = command(*graft_words(toy_files, run, {"--seed": int(change == "seed")}))
    assert status == 2 and change in err
    assert contents(run) == before


def test_compare_writes_a_run_and_honours_require(command, tmp_path):
    rows = tables.two_arms((tables.rate(30, 50), tables.rate(10, 50)), ("item",))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    words = ["compare", tmp_path / "rows.csv", "--require", "beats-controls", "--out"]
    assert command(*words, tmp_path / "a")[0] == 0
    assert command(*words, tmp_path / "b", "--margin", 0.6)[0] == 1
    assert command(*words, tmp_path / "a", "--margin", 0.6)[0] == 2
    assert command("report", tmp_path / "b", "--require", "beats-controls")[0] == 1
    stored = json.loads((tmp_path / "a/findings.json").read_text())
    assert (stored["format"], stored["assay"]) == (1, "compare")
    fields = ["claim", "where", "verdict", "estimate", "low", "high", "n", "method", "reason"]
    assert list(stored["findings"][0]) == fields
    assert len(pd.read_parquet(tmp_path / "a/evidence")) == 100
    rows.assign(value=1 - rows["value"]).to_csv(tmp_path / "rows.csv", index=False)
    assert "data in the table changed" in command(*words, tmp_path / "a")[2]


WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
from nnassay.cli import main
main()
"""


@pytest.mark.usefixtures("figures")
def test_report_compare_and_help_need_no_torch(toy_run, tmp_path):
    def run(*words):
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *map(str, words)], check=True)

    folder = shutil.copytree(toy_run, tmp_path / "run")
    before = contents(folder)
    for name in ("figures", "tables"):
        shutil.rmtree(folder / name)
    for name in ("report.html", "findings.json"):
        (folder / name).unlink()
    run("report", folder)
    assert contents(folder) == before
    tables.two_arms(([1, 2, 4], [0, 0, 1]), ("seed",)).to_csv(tmp_path / "rows.csv")
    run("compare", tmp_path / "rows.csv", "--out", tmp_path / "compared")
    run("graft", "--help")
