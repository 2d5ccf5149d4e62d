"""The commands read as one product."""

import re
import shlex
from importlib import import_module
from unittest import mock

import pytest
import typer

from nnassay import InputError
from nnassay.cli import app
from nnassay.studies import STUDIES

COMMANDS = typer.main.get_command(app).commands
SHARED = {"--out", "--seed", "--device", "--dtype", "--workers", "--config", "--require"}
COMMON = {"--margin", "--retain-margin", "--task", "--keep", "--data", "--template", "--chat"}


def flags(name):
    return {flag: each for each in COMMANDS[name].params for flag in each.opts}


def test_no_summary_is_cut_short(command):
    assert "..." not in command("--help")[1].partition("Commands:")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_that_parses(command, name):
    status, said, _ = command(name, "--help")
    example = re.search(r"Example:\n(.*?)\n\n", said, re.S)[1]
    program, own, *words = shlex.split(example.replace("\\\n", ""))
    assert (status, program, own) == (0, "nnassay", name)
    COMMANDS[name].make_context(name, words)
    assert all(each.help and not each.help.startswith("[") for each in flags(name).values())


@pytest.mark.parametrize(
    "name", ["graft", "audit", "forecast", "gradients", "match", "reliance", "steer", "study"]
)
def test_commands_that_run_models_share_their_flags(name):
    assert set(flags(name)) >= SHARED


def test_a_flag_has_one_form_in_every_command():
    forms = {}
    for name in COMMANDS:
        # A command that draws nothing at random reads its seeds from a column.
        shared = SHARED - {"--seed"} if name in ("compare", "plan") else SHARED
        for flag in (shared | COMMON) & set(flags(name)):
            assert forms.setdefault(flag, flags(name)[flag].metavar) == flags(name)[flag].metavar


@pytest.mark.parametrize("name", ["graft", "audit", "steer"])
def test_help_names_the_claims_that_can_be_required(command, name):
    listed = re.search(r"Claims: (.*?)\n\n", command(name, "--help")[1], re.S)[1]
    names = re.split(r"[,;]\s+", re.sub(r"with --\w+, ", "", listed))
    assert names == [*import_module(f"nnassay.assays.{name}").CLAIMS]


@pytest.mark.parametrize(
    ("words", "claim", "flag"),
    [
        ("steer --model m --task sentiment", "retains", "--keep"),
        ("reliance --model m --base b --task morph", "retains", "--keep"),
        ("reliance --model m --base b --task morph", "content-matters", "--context"),
        ("forecast --data digits", "beats-baseline", "--measure"),
    ],
)
def test_a_claim_that_needs_a_flag_names_it(command, tmp_path, words, claim, flag):
    status, _, error = command(*words.split(), "--out", tmp_path, "--require", claim)
    assert status == 2 and f"'{claim}' is tested only with {flag}." in error


@pytest.mark.parametrize(("words", "chat"), [([], True), (["--no-chat"], False)])
def test_the_flags_of_steer_reach_the_assay(command, monkeypatch, words, chat):
    assay = mock.Mock(side_effect=InputError("Far enough."))
    monkeypatch.setattr("nnassay.assays.steer.steer", assay)
    command("steer", "--model", "m", "--task", "sentiment", "--retain-margin", 0.2, *words)
    assert (assay.call_args.kwargs["chat"], assay.call_args.kwargs["retain_margin"]) == (chat, 0.2)


def test_a_name_that_is_no_device_gets_the_usual_ones(command, tmp_path):
    status, _, error = command("forecast", "--data", "digits", "--out", tmp_path, "--device", "gpu")
    assert status == 2 and "There is no device 'gpu'. Try --device cpu or cuda" in error


def test_help_lists_every_study(command):
    listed = re.search(r"Studies:\n(.*?)\n\n", command("study", "--help")[1], re.S)[1]
    assert [line.split()[0] for line in listed.splitlines()] == [*STUDIES]
