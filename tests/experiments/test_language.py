"""Experiments on a language model's text items, against a plain loop over transformers."""

from contextlib import contextmanager

import pytest
import tiny
import torch
from safetensors.torch import load_file

import nnassay
from nnassay import Arm, InputError
from nnassay.data import load_task

WORDS = tiny.tokenizer()
PAIRS = load_task("morph").items[:30]
CONTRASTS = [
    {"prompt": f"They {item.input}, and", "chosen": item.outputs[0], "rejected": item.input}
    for item in PAIRS
]
BLOCKS = ["model.layers.0", "model.layers.1"]


def plain_score(model, row):
    def log_prob(answer):
        prompt, whole = ([0, *WORDS(row["prompt"] + end).input_ids] for end in ("", f" {answer}"))
        scores = model(torch.tensor([whole])).logits[0].log_softmax(-1)
        return sum(scores[i - 1, whole[i]] for i in range(len(prompt), len(whole))).item()

    return log_prob(row["chosen"]) - log_prob(row["rejected"])


def embedding_difference(trial):
    table = trial.model.get_input_embeddings().weight
    means = [
        table[
            trial.tokenizer(" ".join(getattr(i, side).response for i in trial.fit)).input_ids
        ].mean(0)
        for side in ("positive", "negative")
    ]
    return {"vector": means[0] - means[1]}


def add(trial):
    return {trial.setting["block"]: lambda h: h + 20 * trial.fitted["vector"]}


@contextmanager
def halved_head(trial):
    trial.model.lm_head.weight.data /= 2
    yield


def run(model, arms, data=CONTRASTS, **options):
    return nnassay.experiment(model, data, arms, progress=False, **options)


def scores(result, arm):
    rows = result.evidence.query("split == 'test' and arm == @arm and metric == 'score'")
    return rows, rows["value"].tolist()


def test_edits_changed_weights_and_other_models_score_as_in_a_plain_loop(tmp_path):
    model, other = tiny.model("llama"), tiny.model("llama", seed=1)
    ours = Arm("ours", "treatment", fit=embedding_difference, apply=add, search={"block": BLOCKS})
    arms = [ours, ours.shuffled(draws=2), Arm("halved", "diagnostic", apply=halved_head)]
    arms.append(Arm("other", "diagnostic", apply=lambda _: other))
    data = {"fit": CONTRASTS[:10], "select": CONTRASTS[10:20], "test": CONTRASTS[20:]}
    result = run((model, WORDS), arms, data, out=tmp_path)

    def expected(model):
        return pytest.approx(sorted(plain_score(model, row) for row in data["test"]), abs=1e-3)

    with torch.no_grad():
        assert sorted(scores(result, "untouched")[1]) == expected(model)
        assert sorted(scores(result, "other")[1]) == expected(other)
        rows, values = scores(result, "ours")
        vector = load_file(tmp_path / "artifacts/fit-1-ours.safetensors")["vector"]
        with nnassay.edit(model, {rows["block"].iloc[0]: lambda h: h + 20 * vector}):
            assert sorted(values) == expected(model)
        model.lm_head.weight /= 2
        assert sorted(scores(result, "halved")[1]) == expected(model)
    assert "⟦" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert tiny.hooks_on(model) == 0


def test_a_task_vector_in_a_model_given_by_its_folder(toy_files, toy):
    def mean_state(trial):
        shots = "".join(f" {item.input} -> {item.outputs[0]}\n" for item in trial.fit[:3])
        text = f"{trial.tokenizer.bos_token}{shots} {trial.fit[3].input} ->"
        ids = trial.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        with nnassay.capture(trial.model, layers) as seen:
            trial.model(ids)
        return {name: h[0, -1] for name, h in seen.items()}

    def replace(trial):
        at = trial.setting["layer"]
        return {nnassay.Site(at, positions=-1): lambda h: trial.fitted[at].expand_as(h)}

    layers = [f"model.layers.{i}" for i in range(len(toy[0].model.layers))]
    ours = Arm("vector", "treatment", fit=mean_state, apply=replace)
    options = {"search": {"layer": layers}, "template": " {input} -> {output}\n", "max_select": 10}
    result = run(toy_files / "donor", [ours, ours.randomized()], toy_files / "past.csv", **options)
    assert [each.verdict for each in result.findings] == ["supported"]


def test_an_idle_edit_is_invalid_and_a_long_item_is_refused():
    model = tiny.model("llama", max_position_embeddings=64), WORDS
    idle = Arm("idle", "treatment", apply=lambda _: {BLOCKS[0]: lambda h: h * 1})
    assert run(model, [idle]).findings[0].verdict == "invalid"
    with pytest.raises(InputError, match="64"):
        run(model, [idle], [*CONTRASTS, {"prompt": "so " * 99, "chosen": "a", "rejected": "b"}])


def test_an_arm_may_change_the_prompt_and_an_edits_error_names_its_arm():
    model = tiny.model("llama")
    result = run((model, WORDS), [Arm("polite", "treatment", apply=lambda _: "So. {input}")])
    rows, values = scores(result, "polite")
    tested = [c for c in CONTRASTS if any(c["prompt"] in name for name in rows["item"])]
    with torch.no_grad():
        expected = [plain_score(model, c | {"prompt": "So. " + c["prompt"]}) for c in tested]
    assert sorted(values) == pytest.approx(sorted(expected), abs=1e-3)
    with pytest.raises(ZeroDivisionError) as caught:
        run((model, WORDS), [Arm("bad", "treatment", apply=lambda _: {BLOCKS[0]: lambda h: 1 / 0})])
    assert caught.value.__notes__ == ["In the arm 'bad'."]


def test_prompts_that_fit_in_batch_mb_are_not_computed_again():
    model, tokens, values = tiny.model("llama", hidden_size=128), [], []
    items = [row | {"prompt": row["prompt"] * 6} for row in CONTRASTS]
    model.model.layers[0].register_forward_pre_hook(lambda _, a: tokens.append(a[0].numel()))
    edit = {nnassay.Site(BLOCKS[1], positions=-1): lambda h: h + 1}
    arms = [Arm(name, "treatment", apply=lambda _: edit) for name in ("a", "b", "c")]
    for batch_mb in (1, 512):
        tokens.clear()
        result = nnassay.experiment((model, WORDS), items, arms, batch_mb=batch_mb, progress=False)
        values.append((sum(tokens), result.evidence["value"].tolist()))
    assert 1.5 * values[1][0] < values[0][0]
    assert values[1][1] == pytest.approx(values[0][1], abs=1e-3)
