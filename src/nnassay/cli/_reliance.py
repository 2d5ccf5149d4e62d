"""`nnassay reliance`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnassay._errors import InputError
from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def reliance(
    *,
    model: Annotated[
        str,
        Option(metavar="MODEL", help="A hub name or folder. With --adapter, the adapter's base."),
    ],
    adapter: Annotated[
        Path | None,
        Option(metavar="DIR", help="The add-on is this folder's adapter_model.safetensors."),
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="MODEL", help="The add-on is a fine-tune, which started from this model."),
    ] = None,
    context: Annotated[
        bool, Option("--context", help="The add-on is each item's context, such as a passage.")
    ] = False,
    task: shared.Tasks,
    out: shared.Out,
    keep: shared.Keep = None,
    field: shared.Field = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model trained on the same data without the add-on."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="contains or f1, on generated text. [default: by item's kind]"),
    ] = None,
    shots: Annotated[
        int | None, Option(metavar="N", help="Examples in a prompt. [default: 0]")
    ] = None,
    template: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            parser=shared.unescaped,
            help="How a prompt is written, with {input}, and perhaps {context} and {output}. "
            r"[default: as it stands; for an adapter's pairs, ' {input} -> {output}\n']",
        ),
    ] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--no-chat",
            show_default=False,
            help="Use the tokenizer's chat template. [default: yes, but for an adapter's pairs]",
        ),
    ] = None,
    system: shared.System = None,
    margin: Annotated[
        float | None, Option(metavar="X", help="The smallest gain worth a claim. [default: 0.1]")
    ] = None,
    retain_margin: shared.RetainMargin = None,
    max_test: Annotated[
        int | None, Option(metavar="N", help="Most items to score in a stratum. [default: 1000]")
    ] = None,
    any_base: shared.AnyBase = False,
    seed: shared.Seed = None,
    device: shared.LanguageDevice = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Does my model lean on its adapter, context or fine-tune?

    Name that add-on with one of --adapter, --context and --base. Each task is scored with it on
    and off, and gets verdicts of its own.

    \b
    Claims: helps, overrides; with --keep, retains; with --reference,
      path-degraded; with --context, content-matters and, if the items
      have a gold_context, interface-fails

    \b
    Example:
      nnassay reliance --model openai-community/gpt2 --context \\
        --task questions.jsonl --out runs/context
    """
    from nnassay.assays.reliance import _claims as claims
    from nnassay.assays.reliance import reliance as run
    from nnassay.data import parse_fields

    settings = shared.settings_from(
        config,
        context=context or None,
        fields=parse_fields(field) or None,
        metric=metric,
        shots=shots,
        template=template,
        chat=chat,
        system=system,
        margin=margin,
        retain_margin=retain_margin,
        max_test=max_test,
        any_base=any_base or None,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    apart = {name: settings.pop(name) for name in ("metric", "workers") if name in settings}
    # A key of the file must never be taken for one of the function's other arguments.
    checked = claims.LanguageConfig.of(settings)
    if [adapter is not None, base is not None, checked.context].count(True) != 1:
        raise InputError("Name the add-on with exactly one of --context, --adapter and --base.")
    plain = claims.possible([claims.ON.name, claims.OFF.name])
    arms = {"--reference": [claims.REFERENCE], "--context": [claims.ORACLE, claims.SHAM]}
    flags = {claims.RETAINS: "--keep"} | {
        claim: flag
        for flag, added in arms.items()
        for claim in claims.possible([arm.name for arm in (claims.ON, claims.OFF, *added)])
        if claim not in plain
    }
    used = {"--keep": keep, "--reference": reference, "--context": checked.context}
    lacking = {claim: flag for claim, flag in flags.items() if not used[flag]}
    check_required(require, [*plain, *flags], lacking)
    given: dict[str, Any] = {"adapter": adapter, "base": base, "reference": reference}
    result = run(model, task, keep=keep or None, out=out, **given, **apart, **checked.model_dump())
    conclude(result, out, require)
