"""`nnassay steer`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude

_NOT_SETTINGS = ("vector", "donor", "keep", "judge", "openings", "neutral", "workers")
_TESTED_WITH = {
    "shows-in-text": "judge",
    "transfers": "donor",
    "retains": "keep",
    "beats-prompt": "prompt",
}


def steer(
    *,
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="The model to steer: a hub name or folder.")
    ],
    task: Annotated[
        str, Option(metavar="NAME_OR_FILE", help="sentiment, upper-case, or a file of contrasts.")
    ],
    out: shared.Out = Path("runs/steer"),
    vector: Annotated[
        str | None,
        Option(metavar="FILE", help="Test this vector (.safetensors, .npy or .gguf); fit none."),
    ] = None,
    donor: Annotated[
        str | None, Option(metavar="MODEL", help="Fit the vector in this model, and carry it over.")
    ] = None,
    judge: Annotated[
        str | None,
        Option(
            metavar="PATTERN_OR_MODEL",
            help="Judge generated text by a regular expression, or by a text classifier.",
        ),
    ] = None,
    judge_label: Annotated[
        str | None, Option(metavar="LABEL", help="The classifier's label for the behaviour.")
    ] = None,
    openings: Annotated[
        str | None,
        Option(metavar="FILE", help="Prompts to generate from. [default: the test items']"),
    ] = None,
    keep: shared.Keep = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="An instruction to compare the vector with.")
    ] = None,
    budget: Annotated[
        float | None,
        Option(metavar="X", help="Every vector's harm, as KL in nats a token. [default: 0.1]"),
    ] = None,
    neutral: Annotated[
        str | None,
        Option(metavar="FILE", help="Texts to measure harm on. [default: English prose]"),
    ] = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="mean-difference, pca or probe. [default: mean-difference]"),
    ] = None,
    layers: Annotated[
        list[int] | None,
        Option(
            "--layer", metavar="N", help="Search this layer, from 0. Repeatable. [default: four]"
        ),
    ] = None,
    positions: Annotated[
        str | None,
        Option(
            metavar="all|response",
            help="Where the vector is added. [default: response for A/B answers, or else all]",
        ),
    ] = None,
    direction: Annotated[
        str | None, Option(metavar="toward|away", help="Test only this one. [default: both]")
    ] = None,
    ablate: Annotated[
        bool | None, Option("--ablate", help="Project the direction out, and do not add it.")
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="LABEL", help="For texts with two labels, the behaviour's.")
    ] = None,
    field: shared.Field = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--no-chat",
            show_default=False,
            help="Use the tokenizer's chat template. [default: yes]",
        ),
    ] = None,
    system: shared.System = None,
    template: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            parser=shared.unescaped,
            help=r"How a prompt is written, such as 'Q: {input}\nA: {output}'.",
        ),
    ] = None,
    margin: Annotated[
        float | None,
        Option(metavar="X", help="The smallest gain in log-odds worth a claim. [default: 0.1]"),
    ] = None,
    retain_margin: shared.RetainMargin = None,
    max_fit: Annotated[
        int | None, Option(metavar="N", help="Most pairs to fit on. [default: 200]")
    ] = None,
    max_select: Annotated[
        int | None, Option(metavar="N", help="Most pairs to select on. [default: 32]")
    ] = None,
    max_test: Annotated[
        int | None, Option(metavar="N", help="Most pairs to test on. [default: 150]")
    ] = None,
    max_generated: Annotated[
        int | None, Option(metavar="N", help="Most texts of each vector to judge. [default: 48]")
    ] = None,
    neutral_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Tokens of neutral text that set a strength. [default: 128]"),
    ] = None,
    seed: shared.Seed = None,
    device: shared.LanguageDevice = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Does this vector steer the model, and what does it break?

    \b
    Claims: steers; with --judge, shows-in-text; with --donor, transfers;
      with --keep, retains; with --prompt, beats-prompt

    \b
    Example:
      nnassay steer --model openai-community/gpt2 --task sentiment --out runs/sentiment
    """
    flags = dict(locals())
    from nnassay.assays.steer import CLAIMS, SteerConfig, steer
    from nnassay.data import parse_fields

    for name in ("model", "task", "out", "field", "config", "require"):
        del flags[name]
    settings = shared.settings_from(config, **flags, fields=parse_fields(field) or None)
    lacking = {claim: f"--{name}" for claim, name in _TESTED_WITH.items() if not settings.get(name)}
    check_required(require, CLAIMS, lacking)
    apart = {name: settings.pop(name) for name in _NOT_SETTINGS if name in settings}
    # A key of the file must never be taken for one of the function's other arguments.
    checked = SteerConfig.of(settings).model_dump()
    conclude(steer(model, task, out=out, **apart, **checked), out, require)
