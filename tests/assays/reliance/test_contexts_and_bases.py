"""Passages and fine-tunes as add-ons, against plain loops over transformers."""

import json
import re
import runpy
import weakref
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from planted_memory import verdicts

import nnassay
from nnassay import InputError
from nnassay.assays.reliance._claims import ON, SHAM, Given, LanguageConfig
from nnassay.assays.reliance._tasks import read_tasks
from nnassay.data import load_task
from nnassay.lm import Source

EXAMPLES = Path(__file__).parents[3] / "examples"
WORDS = [item.input for item in load_task("morph").items[:120]]
TOKENIZER = tiny.tokenizer()
COLOURS = ["red", "green", "blue", "black"]
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:\n{% endif %}"
)


def run(model, tasks, **options):
    pair = (model, tiny.tokenizer()) if isinstance(model, torch.nn.Module) else model
    return nnassay.reliance(pair, tasks, progress=False, **options)


@torch.no_grad()
def along(model, prompt, answer, start=(0,)):
    """The log-probabilities at each of the answer's positions, and its tokens."""
    before, whole = ([*start, *TOKENIZER(t)["input_ids"]] for t in (prompt, prompt + answer))
    logits = model(torch.tensor([whole])).logits[0, len(before) - 1 : -1]
    return logits.log_softmax(dim=1), whole[len(before) :]


def log_prob(*given):
    log_probs, tokens = along(*given)
    return float(log_probs[range(len(tokens)), tokens].sum())


def chosen(model, prompt, choices=COLOURS):
    return max(choices, key=lambda choice: log_prob(model, prompt, f" {choice}"))


def values(result, arm, metric="accuracy"):
    rows = result.evidence
    rows = rows[(rows["arm"] == arm) & (rows["metric"] == metric)]
    return dict(zip(rows["item"], rows["value"], strict=True))


def finding(result, claim):
    (found,) = [each for each in result.findings if each.claim == claim]
    return found


def strata_of(items, **settings):
    config = LanguageConfig(context=True, **settings)
    return read_tasks(items, None, Given(*[None] * 9), config)


def tuned_model():
    model = tiny.model("llama")
    with torch.no_grad():
        model.lm_head.weight += tiny.model("llama", seed=1).lm_head.weight
    return model


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    models = {"base": tiny.model("llama"), "copy": tiny.model("llama"), "tuned": tuned_model()}
    for name, model in models.items():
        model.save_pretrained(home / name)
        tiny.tokenizer().save_pretrained(home / name)
    # Each is a two-way choice on which the two models disagree.
    pairs = list(zip(WORDS, WORDS[1:] + WORDS[:1], WORDS[2:] + WORDS[:2], strict=True))
    liked = [(w, *(chosen(models[m], w, ab) for m in ("tuned", "base"))) for w, *ab in pairs]
    rows = pd.DataFrame([row for row in liked if row[1] != row[2]])
    rows.set_axis(["input", "output", "wrong"], axis=1).to_csv(home / "new.csv", index=False)
    rows.set_axis(["input", "wrong", "output"], axis=1).to_csv(home / "old.csv", index=False)
    return home


def test_each_arm_of_a_context_run_is_a_plain_loop_with_that_arms_passage():
    model = tiny.model("llama")
    items = []
    for i, word in enumerate(WORDS[:16]):
        gold, choices = f"{WORDS[40 + i]} {WORDS[80 + i]}.", WORDS[i + 1 : i + 5]
        answer = chosen(model, f"{gold} {word}", choices)
        passages = {"context": f"{WORDS[80 + i]} and so on.", "gold_context": gold}
        items.append({"question": word, "choices": choices, "answer": answer} | passages)
    result = run(model, items, context=True)
    (stratum,) = strata_of(items)
    shams = {item.name: item.context for item in stratum.shown[SHAM]}
    passages = {
        "on": lambda item: item["context"] + " ",
        "off": lambda item: "",
        "oracle": lambda item: item["gold_context"] + " ",
        "sham": lambda item: shams[item["question"]] + " ",
    }
    for arm, passage in passages.items():
        prompts = {item["question"]: (passage(item) + item["question"], item) for item in items}
        right = {q: chosen(model, p, i["choices"]) == i["answer"] for q, (p, i) in prompts.items()}
        sums = {q: log_prob(model, p, f" {i['answer']}") for q, (p, i) in prompts.items()}
        assert values(result, arm) == right
        assert values(result, arm, "log-prob") == pytest.approx(sums, abs=1e-3)
    on, off = values(result, "on"), values(result, "off")
    for claim, alone in (("spoils", 1), ("mends", 0)):
        flips = [on[item] != alone for item in off if off[item] == alone]
        rate = finding(result, claim)
        assert (rate.estimate, rate.n) == (pytest.approx(sum(flips) / len(flips)), len(flips))
        assert rate.low <= rate.estimate <= rate.high
    shown = next(table.rows for table in result._page.tables if table.name == "prompts")
    assert set(shown["arm"]) == set(passages) and shown.iloc[:, -1].str.startswith("<s>").all()


def questions(count, passages, **more):
    return [
        {"question": f"{word} is", "answer": COLOURS[i % 4]}
        | {"context": f"Part {i % passages} is {COLOURS[i % passages % 4]}."}
        | {name: make(i) for name, make in more.items()}
        for i, word in enumerate(WORDS[:count])
    ]


def test_a_sham_comes_from_another_cluster_and_lacks_the_answer():
    (stratum,) = strata_of(questions(96, 24, cluster=lambda i: f"topic {i % 12}"))
    topics = {item.context: item.cluster for item in stratum.shown[ON]}
    shams = stratum.shown[SHAM]
    assert all(topics[s.context] != s.cluster and s.outputs[0] not in s.context for s in shams)
    assert len({each.context for each in shams}) > 15
    assert "occurs in 0% of the questions and 100% of the contexts" in " ".join(stratum.notes)


def test_a_sham_that_cannot_be_had_is_never_passed_over_in_silence():
    (alone,) = strata_of(questions(12, 1))
    assert SHAM not in alone.shown and "there is no sham" in alone.notes[-1]
    (leaky,) = strata_of([each | {"answer": "part"} for each in questions(12, 6)])
    assert "It holds it for 12 item(s)" in leaky.notes[-1]


def test_contexts_that_hold_the_answer_only_by_chance_get_a_sham_that_does_too():
    items = [
        {"question": f"Q{i}", "answer": COLOURS[i % 2], "context": f"{i} is {COLOURS[i // 2 % 2]}."}
        for i in range(200)
    ]
    (stratum,) = strata_of(items)
    assert 80 < sum(each.outputs[0] in each.context for each in stratum.shown[SHAM]) < 120


def test_an_item_finds_the_one_context_that_lies_outside_its_cluster():
    items = [
        {"question": f"Q{i}", "answer": "red", "context": f"Page {i}.", "cluster": str(i == 0)}
        for i in range(300)
    ]
    assert {"Page 0."} < {each.context for each in strata_of(items)[0].shown[SHAM]}


def test_one_item_that_names_its_cluster_leaves_the_others_joined_by_passage():
    items = questions(80, 10)
    items[0]["cluster"] = "own"
    assert len(set(strata_of(items)[0].clusters)) == 11


def test_examples_never_come_from_the_items_own_passage():
    items = [each | {"question": f"p{i % 10}q{i}"} for i, each in enumerate(questions(80, 10))]
    for item in strata_of(items, shots=5)[0].shown[ON]:
        *examples, own = re.findall(r"p(\d)q", item.input)
        assert len(examples) == 5 and own not in examples


def test_retains_is_never_supported_by_two_scores_of_nothing():
    texts, base = [{"text": f"{w} and go"} for w in WORDS[:8]], tiny.model("llama")
    options = {"base": (base, tiny.tokenizer()), "metric": "contains", "max_new_tokens": 1}
    keep = {"texts": texts, "pairs": [(word, "zzz") for word in WORDS[:80]]}
    result = run(tuned_model(), [("go", "went"), ("see", "saw")], keep=keep, **options)
    assert set(result.evidence.query("stratum == 'texts'")["metric"]) >= {"log-prob a token"}
    (pairs,) = [f for f in result.findings if f.verdict and f.where["stratum"] == "pairs"]
    assert pairs.verdict == "invalid" and "nothing to retain" in pairs.reason
    with pytest.raises(InputError, match="no answer for contains"):
        run(tuned_model(), texts, **options)


def test_questions_that_share_a_passage_are_one_cluster_unless_the_file_says_otherwise():
    model, wrong = tiny.model("llama"), {"wrong": lambda i: COLOURS[(i + 1) % 4]}
    by_passage = finding(run(model, questions(48, 12, **wrong), context=True), "helps")
    assert by_passage.n == 12 and "cluster" in by_passage.reason + by_passage.method
    apart = run(model, questions(48, 12, cluster=str, **wrong), context=True)
    assert finding(apart, "helps").n == 48


def test_a_retriever_that_returns_few_passages_does_not_chain_all_items_together():
    (stratum,) = strata_of(questions(48, 2, gold_context=lambda i: f"Page {i // 3}."))
    assert len(set(stratum.clusters)) == 16 and "would chain 48" in " ".join(stratum.notes)


def test_items_name_their_own_strata():
    found = strata_of(questions(30, 30, stratum=lambda i: "easy" if i < 10 else "hard"))
    assert [(each.name, len(each.shown[ON])) for each in found] == [("easy", 10), ("hard", 20)]


def test_fields_and_a_template_come_from_flags(command, home, tmp_path):
    rows = [{"q": w, "true": " red", "new": " blue"} for w in WORDS[:12]]
    (tmp_path / "facts.json").write_text(json.dumps(rows))
    words = ["reliance", "--model", home / "base", "--task", tmp_path / "facts.json", "--context"]
    words += ["--field", "input=q", "--field", "output=true", "--out", tmp_path / "run"]
    status, _, err = command(*words)
    assert status == 2 and "its fields are q, true, new" in err and "--field context=" in err
    words += ["--field", r"context=Say:\t{q}{new}.", "--template", r"{context}\nQ: {input}\nA:"]
    status, out, _ = command(*words)
    assert status == 0 and "--field wrong=NAME" in out
    assert "the share that it spoils is undefined, as no item counts toward it" in out
    result, model = nnassay.load(tmp_path / "run"), tiny.model("llama")
    for arm, form in (("on", "Say:\t{0} blue.\nQ: {0}\nA:"), ("off", "Q: {0}\nA:")):
        expected = {word: log_prob(model, form.format(word), " red") for word in WORDS[:12]}
        assert values(result, arm, "log-prob") == pytest.approx(expected, abs=1e-3)
    status, out, _ = command(*words, "--require", "interface-fails")
    assert status == 1 and "did not test the claim 'interface-fails'" in out


@pytest.mark.parametrize(
    ("options", "form", "answer", "start"),
    [
        ({}, "<s>user: {}\n<s>assistant:\n", "red", ()),
        ({"system": "Be brief."}, "<s>system: Be brief.\n<s>user: {}\n<s>assistant:\n", "red", ()),
        ({"chat": False}, "{}", " red", (0,)),
    ],
)
def test_a_chat_template_is_used_unless_it_is_turned_off(options, form, answer, start):
    model, words = tiny.model("llama"), tiny.tokenizer(chat_template=CHAT)
    items = [{"input": word, "output": "red", "context": f"A {word}."} for word in WORDS[:4]]
    found = values(run((model, words), items, context=True, **options), "on", "log-prob")
    prompts = {word: form.format(f"A {word}. {word}") for word in WORDS[:4]}
    expected = {word: log_prob(model, each, answer, start) for word, each in prompts.items()}
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_fine_tune_that_forgot_fails_the_gate_and_its_copy_is_invalid(command, home, tmp_path):
    def reliance(model):
        given = ["--model", home / model, "--base", home / "base", "--require", "retains"]
        files = ["--task", home / "new.csv", "--keep", home / "old.csv"]
        status = command("reliance", *given, *files, "--out", tmp_path / model)[0]
        return status, nnassay.load(tmp_path / model)

    status, result = reliance("tuned")
    assert status == 1
    assert verdicts(result) == {"helps": "supported", "overrides": "refuted", "retains": "refuted"}
    old = pd.read_csv(home / "old.csv").set_index("input").sort_index()
    lost = pd.read_csv(tmp_path / "tuned/tables/lost.csv").set_index("item").sort_index()
    assert lost[["said off", "said on"]].values.tolist() == old[["output", "wrong"]].values.tolist()
    status, result = reliance("copy")
    judged = [each for each in result.findings if each.verdict]
    assert status == 1 and len(judged) == 3
    assert all(each.verdict == "invalid" and "a copy of its base" in each.reason for each in judged)
    moved = [(f.estimate, f.low, f.high) for f in result.findings if f.claim == "kl-from-base"]
    assert moved == [(0, None, None)] * 2


def test_a_resume_sees_a_chat_template_that_changed_under_the_same_name(tmp_path):
    words = tiny.tokenizer(chat_template=CHAT)
    pair, options = (tiny.model("llama"), words), {"context": True, "out": tmp_path}
    run(pair, questions(4, 4), **options)
    words.chat_template = CHAT.replace("assistant:", "reply:")
    with pytest.raises(InputError, match="behaviour of the arm on changed"):
        run(pair, questions(4, 4), **options)


def test_a_resume_sees_a_changed_gold_context_that_its_probe_does_not_score(tmp_path):
    model, items = tiny.model("llama"), questions(40, 40, gold_context=lambda i: f"Page {i}.")
    options = {"context": True, "out": tmp_path}
    run(model, items, **options)
    items[17]["gold_context"] = "Another page."
    with pytest.raises(InputError, match="items of the stratum task changed"):
        run(model, items, **options)


def test_the_two_models_are_never_in_memory_together(home, monkeypatch):
    alive, read = weakref.WeakSet(), Source._read_weights

    def watched(source):
        assert not alive
        module = read(source)
        alive.add(module.lm_head)
        return module

    monkeypatch.setattr(Source, "_read_weights", watched)
    options = {"base": home / "base", "keep": home / "old.csv", "reference": home / "copy"}
    assert verdicts(run(home / "tuned", home / "new.csv", **options))["helps"] == "supported"


def test_every_kind_of_item_has_its_own_score_and_the_divergence_from_the_base(tmp_path):
    tuned, base, few = tuned_model(), tiny.model("llama"), WORDS[:5]
    turns = [("user", "{}"), ("assistant", "red and blue")]
    tasks = {
        "texts": [{"text": f"{word} and go"} for word in few],
        "chats": [
            {"messages": [{"role": r, "content": c.format(w)} for r, c in turns]} for w in few
        ],
        "contrasts": [{"prompt": word, "chosen": " red", "rejected": " blue"} for word in few],
        "choices": [{"question": word, "choices": COLOURS, "answer": "red"} for word in few],
    }
    result = run(tuned, tasks, base=(base, tiny.tokenizer()), out=tmp_path)
    rows = result.evidence.query("arm == 'on'").groupby(["stratum", "metric"])["value"].mean()

    def mean(score):
        return pytest.approx(sum(map(score, few)) / len(few), abs=1e-3)

    def a_token(prompt, answer):
        return log_prob(tuned, prompt, answer) / len(along(tuned, prompt, answer)[1])

    def divergence(word):
        ours, theirs = (along(model, "", f"{word} and go")[0] for model in (tuned, base))
        return float((theirs.exp() * (theirs - ours)).sum(dim=1).mean())

    per_token = rows[:, "log-prob a token"]
    assert per_token["texts"] == mean(lambda word: a_token("", f"{word} and go"))
    assert per_token["chats"] == mean(lambda w: a_token(f"User: {w}\nAssistant:", " red and blue"))
    assert rows["contrasts", "log-odds"] == mean(
        lambda word: log_prob(tuned, word, " red") - log_prob(tuned, word, " blue")
    )
    assert rows["choices", "accuracy"] == mean(lambda word: chosen(tuned, word) == "red")
    exact = sum(map(divergence, few)) / len(few)
    # All but the base's 256 likeliest tokens count as one, which can only lower it.
    assert 0.7 * exact < rows["texts", "kl-from-base"] <= exact + 1e-4
    assert set(pd.read_csv(tmp_path / "tables/arms.csv")["stratum"]) == set(tasks)


def test_a_function_of_the_text_is_the_score_and_cannot_change_under_a_folder(tmp_path):
    model, weight = tiny.model("llama"), [1]

    def judge(item, text):
        return weight[0] * len(item.context or "") + 0 * len(text)

    options = {"context": True, "metric": judge, "max_new_tokens": 2, "out": tmp_path}
    result = run(model, questions(6, 6), **options)
    assert set(values(result, "off", "score").values()) == {0}
    assert sorted(values(result, "on", "score").values()) == [14, 14, 15, 16, 16, 16]
    with pytest.raises(InputError, match="fields of the stratum task"):
        run(model, questions(6, 6, gold=str), **options)
    weight[0] = 2
    with pytest.raises(InputError, match="behaviour of the arm on changed"):
        run(model, questions(6, 6), **options)


@pytest.mark.parametrize("metric", [None, "f1", lambda item, text: 1])
def test_a_language_model_whose_logits_are_not_numbers_is_invalid(metric):
    model = tiny.model("llama")
    model.model.norm.weight.data[0] = torch.nan
    result = run(model, questions(6, 6), context=True, metric=metric, max_new_tokens=2)
    assert set(verdicts(result).values()) == {"invalid"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "exactly one of"),
        (["--context", "--base", "{home}/copy"], "exactly one of"),
        (["--base", "{home}/missing"], "No model folder"),
        (["--base", "{home}/copy", "--require", "retains"], "only with --keep"),
        (["--base", "{home}/copy", "--keep", "{home}/new.csv"], "named 'new'"),
        (["--base", "{home}/copy", "--metric", "bleu"], "cannot be 'bleu'"),
        (["--base", "{home}/copy", "--margin", "10"], "margin cannot be 10"),
        (["--base", "{home}/copy", "--template", "Q:"], "needs {input}"),
        (["--base", "{home}/copy", "--field", "inptu=q"], "Did you mean 'input'"),
    ],
)
def test_bad_flags_get_one_line(flags, words, command, home, tmp_path):
    given = ["--model", home / "tuned", "--task", home / "new.csv", "--out", tmp_path / "run"]
    status, _, err = command("reliance", *given, *(each.format(home=home) for each in flags))
    assert status == 2 and words in err and err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_scores_a_token_are_not_compared_across_tokenizers():
    base = tiny.model("llama"), tiny.tokenizer(sentencepiece=True)
    with pytest.raises(InputError, match="other tokenizers"):
        run(tuned_model(), [{"text": "go and see"}], base=base)
    result = run(tuned_model(), [("go", "went"), ("see", "saw")], base=base)
    assert re.search("other tokenizers, so they have no KL", str(result))


def test_the_retrieval_example_has_a_good_a_weak_and_an_irrelevant_retriever(tmp_path):
    runpy.run_path(str(EXAMPLES / "retrieval.py"))["main"](tmp_path)
    found = {}
    for name in ("good", "weak", "irrelevant"):
        (stratum,) = strata_of(tmp_path / f"{name}.jsonl")
        found[name] = pd.Series(i.context == i.gold_context for i in stratum.shown[ON]).mean()
    assert found["good"] == 1 and 0 < found["weak"] < 0.6 and found["irrelevant"] == 0


def test_the_fine_tuning_example_trains_a_model_that_the_assay_can_test(home, tmp_path):
    main = runpy.run_path(str(EXAMPLES / "fine_tune_forgets.py"))["main"]
    main.__globals__["STEPS"] = 3
    main(tmp_path, home / "base")
    options = {"base": home / "base", "keep": tmp_path / "counting.csv", "max_test": 20}
    result = run(tmp_path / "tuned", tmp_path / "past.csv", **options)
    assert verdicts(result)["helps"] != "invalid" and "retains" in verdicts(result)
