"""Does this vector steer the model, and what does it break?"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from nnassay._settings import checks_keywords
from nnassay.assays.steer._design import CLAIMS, Direction, Method, SteerConfig
from nnassay.runs import Result, Runner

__all__ = ["CLAIMS", "SteerConfig", "steer"]


@checks_keywords
def steer(
    model: Any,
    task: Any,
    *,
    vector: Any = None,
    donor: Any = None,
    keep: Any = None,
    judge: str | Callable[[str], Any] | None = None,
    judge_label: str | None = None,
    prompt: str | None = None,
    method: Method = "mean-difference",
    budget: float = 0.1,
    layers: int | Sequence[int] | None = None,
    positions: Literal["all", "response"] | None = None,
    direction: Direction | None = None,
    ablate: bool = False,
    map: Literal["ridge", "procrustes", "cca", "identity"] = "ridge",
    openings: Any = None,
    neutral: Any = None,
    positive: str | None = None,
    margin: float = 0.1,
    text_margin: float = 0.1,
    retain_margin: float = 0.05,
    draws: int = 19,
    max_fit: int = 200,
    max_select: int = 32,
    max_test: int = 150,
    max_keep: int = 500,
    max_generated: int = 48,
    max_new_tokens: int = 16,
    neutral_tokens: int = 128,
    fields: Mapping[str, str] | None = None,
    chat: bool = True,
    system: str | None = None,
    template: str | None = None,
    batch_mb: int = 768,
    fast: bool = True,
    seed: int = 0,
    device: Any = None,
    dtype: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Tests whether a steering vector beats random ones that do as much harm.

    The vector and each draw of its nulls are scaled to one KL divergence on neutral text, take
    their best layer on the select split, and are scored once on the test split. The model comes
    back as it was given, and the vector is in the run's `artifacts/`.

    Args:
        model: A causal language model: a name, a folder or a `(model, tokenizer)` pair.
        task: Contrasts: `sentiment`, `upper-case`, a file, or items in memory.
        vector: A vector to test in place of ours: a safetensors, `.npy` or GGUF file; a tensor of
            [width] or [layer, width]; or a dict from layers to tensors.
        donor: Another model, in which the vector is fitted. A map carries it over.
        keep: A task that the vector must not harm, or a list of such files.
        judge: What tells whether a generated text shows the behaviour: a regular expression, a
            text classifier's name, or a function of the text that returns a truth value.
        judge_label: The classifier's label for the behaviour.
        prompt: An instruction that asks for the behaviour, for the vector to be compared with.
        method: How a vector is fitted.
        budget: The harm that every vector is scaled to, in nats a token.
        layers: The blocks whose outputs are searched, from 0. By default four, across the depth.
        positions: `all` but the first, or the `response`, from the prompt's last token on. By
            default `response` where the answers are letters.
        direction: `toward` or `away` alone, in place of both.
        ablate: Whether the direction is projected out, and not added.
        map: The kind of map from the donor's states.
        openings: A task whose prompts text is generated from, in place of the test items' own.
        neutral: A task of texts to measure harm on, in place of the built-in English prose.
        positive: For texts with two labels, the label of the behaviour.
        margin: The smallest gain in log-odds that is worth a claim, in nats.
        text_margin: Likewise, in the share of generated texts that show the behaviour.
        retain_margin: The largest loss on a `keep` task that counts as no harm.
        draws: How often each null is drawn.
        max_fit: The most pairs to fit on.
        max_select: The most pairs to select a layer on.
        max_test: The most pairs to test on.
        max_keep: The most items of each `keep` task.
        max_generated: The most texts that each vector generates for the judge.
        max_new_tokens: The length of each.
        neutral_tokens: How much neutral text sets a strength, and how much more measures harm.
        fields: For a file, the field that holds each part of an item.
        chat: Whether to use the tokenizer's chat template.
        system: The system prompt.
        template: How a prompt is written, as in `"Q: {input}\\nA: {output}"`.
        batch_mb: About how much memory batches and cached prompts may take.
        fast: Whether work that a vector cannot change is done only once.
        seed: Sets the splits and the nulls.
        device: Where to load a model that is given by name.
        dtype: Likewise.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs. Each holds the model.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: For a model, task, vector, judge, setting or folder that cannot serve.
    """
    config = SteerConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    from nnassay.assays.steer._items import read_inputs

    inputs = read_inputs(task, keep, openings, neutral, config)
    # Only now does transformers load, so that a fault in the items is reported at once.
    from nnassay.assays.steer._recipe import run_steering

    return run_steering(model, donor, vector, judge, inputs, config, runner)
