"""The item scorer against loops that run one sequence at a time, with hooks of their own."""

import gc
import itertools
import math
import random
import weakref
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch

from nnassay import InputError, Site
from nnassay.data import Choice, Completion, Contrast, Conversation, Item, Message, Text
from nnassay.lm import Edit, ItemScorer, Prompting

PASSAGE = "The old man walked down to the river in the morning, and he saw a boat there."
CHOICES = [
    Choice("He saw a", ("boat", "boat on the river", "dog in the house"), 0, context=PASSAGE),
    Choice("He walked to the", ("river", "market"), 1, context=PASSAGE),
    Choice("He saw", ("a boat", "a bird", "nothing at all"), 2, context=PASSAGE),
    Choice("Go", ("home", "away from here"), 0),
    Choice("The old man", ("walked", "swam"), 0),
]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


def tokens_of(model, item):
    words, prompt = model.codec.tokenizer, " ".join(filter(None, [item.context, item.prompt]))
    own = [0, *words(prompt)["input_ids"]]
    return own, [[0, *words(f"{prompt} {c}")["input_ids"]][len(own) :] for c in item.choices]


def logits_alone(model, prompt, more, hooks=()):
    """A hook is a module's path, a test of (position, prompt length), and a function."""
    with ExitStack() as stack, torch.no_grad():
        for path, wanted, function in hooks:

            def patch(module, args, output, wanted=wanted, function=function):
                hidden = output[0] if isinstance(output, tuple) else output
                where = [p for p in range(hidden.shape[1]) if wanted(p, len(prompt))]
                hidden[:, where] = function(hidden[:, where])

            stack.enter_context(model.module.get_submodule(path).register_forward_hook(patch))
        return model.outer(input_ids=torch.tensor([[*prompt, *more]])).logits[0, len(prompt) - 1 :]


def log_probs_alone(model, items, hooks=()):
    found = []
    for item in items:
        prompt, answers = tokens_of(model, item)
        for answer in answers:
            scores = logits_alone(model, prompt, answer[:-1], hooks).log_softmax(1)
            found.append(float(scores[range(len(answer)), answer].sum()))
    return found


def flat(log_probs):
    return list(itertools.chain(*log_probs))


def add(hidden):
    return hidden + VECTOR


def halve(hidden):
    return hidden / 2


def centre(hidden):
    return hidden - hidden.mean(dim=1, keepdim=True)


def add_at_the_end(hidden):
    hidden[:, -1] += VECTOR
    return hidden


def everywhere(position, prompt):
    return True


def twins(model):
    """Edit sets for every route, each with the hooks that it stands for."""
    low, middle, top = model.sites
    inner = f"{middle}.{'mixer' if hasattr(model.blocks[1], 'mixer') else 'mlp'}"
    embedding = next(
        path
        for path, each in model.module.named_modules()
        if each is model.module.get_input_embeddings()
    )
    return [
        (None, []),
        (Edit(1, VECTOR, True), [(middle, lambda p, n: p == n - 1, lambda h: VECTOR)]),
        ({Site(top, positions=-1): add}, [(top, lambda p, n: p == n - 1, add)]),
        ({Site(low, positions=slice(-1, None)): add}, [(low, lambda p, n: p >= n - 1, add)]),
        ({Site(middle, positions=slice(1, None)): add}, [(middle, lambda p, n: p >= 1, add)]),
        ({Site(low, positions=[1, -2]): add}, [(low, lambda p, n: p in (1, n - 2), add)]),
        ({Site(low, positions=slice(None, -1)): halve}, [(low, lambda p, n: p < n - 1, halve)]),
        ({top: add, low: halve}, [(top, everywhere, add), (low, everywhere, halve)]),
        ({inner: add}, [(inner, everywhere, add)]),
        ({inner.replace(middle, low): add}, [(inner.replace(middle, low), everywhere, add)]),
        ({embedding: halve}, [(embedding, everywhere, halve)]),
        ({middle: centre}, [(middle, everywhere, centre)]),
        ({low: add_at_the_end}, [(low, everywhere, add_at_the_end)]),
    ]


def fed_to(module):
    """A list that gains the count of tokens in each of the module's calls."""
    fed = []
    module.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[:-1].numel()))
    return fed


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_every_route_gives_the_log_probabilities_of_plain_hooks(kind):
    model = tiny.wrap(tiny.model(kind))
    items = CHOICES[2:] if kind == "mamba" else CHOICES
    scorer, pairs = ItemScorer(model, items), twins(model)
    found = scorer.log_probs([edit_set for edit_set, _ in pairs])
    for own, (_, hooks) in zip(found, pairs, strict=True):
        assert flat(own) == pytest.approx(log_probs_alone(model, items, hooks), abs=2e-3)
    assert bool(scorer.notes) == (kind == "mamba")
    assert tiny.hooks_on(model.module) == 0


@pytest.mark.parametrize("memory", [1, 120_000, 2**28])
def test_no_budget_and_no_order_of_calls_changes_a_score(memory):
    model = tiny.wrap(tiny.model("gemma2"), memory=memory)
    scorer, draw = ItemScorer(model, CHOICES), random.Random(memory)
    edit_sets = [edit_set for edit_set, _ in twins(model)[:10]]
    expected = ItemScorer(model, CHOICES, fast=False).log_probs(edit_sets)
    for _ in range(8):
        sets, items = draw.choices(range(10), k=draw.randint(1, 3)), draw.choices(range(5), k=3)
        for e, own in zip(sets, scorer.log_probs([edit_sets[e] for e in sets], items), strict=True):
            assert flat(own) == pytest.approx(flat(expected[e][i] for i in items), abs=1e-3)
    assert not scorer.notes


def test_what_items_and_edit_sets_share_is_computed_once():
    model = tiny.wrap(tiny.model("llama"))
    scorer = ItemScorer(model, CHOICES)
    at_the_end = [{Site(model.sites[1], positions=slice(-1, None)): f} for f in (add, halve)]
    scorer.log_probs(at_the_end, [3])
    scorer._passes.clear()
    first, last, head = (
        fed_to(m) for m in (model.blocks[0], model.blocks[2], model.module.lm_head)
    )
    sequences = [(p, a) for p, answers in (tokens_of(model, c) for c in CHOICES) for a in answers]
    whole = sum(len(p + a) - 1 for p, a in sequences)
    scored = {(*p, None, *a[:i]) for p, a in sequences for i in range(len(a))}

    scorer.log_probs([None])
    assert sum(first) < whole / 3 and 0 < sum(head) <= len(scored)
    first.clear(), last.clear()
    scorer.log_probs(at_the_end)
    assert not first and 0 < sum(last) < 2 * 2 * len(scored)
    scorer.log_probs([{model.sites[1]: add}])
    once = sum(first)
    scorer.log_probs([{model.sites[1]: halve}, {model.sites[0]: add}, None])
    assert 0 < sum(first) == once < whole / 3


def test_each_item_may_have_its_own_vector():
    model = tiny.wrap(tiny.model("gpt2"))
    vectors = torch.randn(5, 32, generator=torch.Generator().manual_seed(1))
    scorer = ItemScorer(model, CHOICES)
    (found,) = scorer.log_probs([Edit(0, vectors, False)], [4, 1])
    for own, i in zip(found, (4, 1), strict=True):
        hook = model.sites[0], lambda p, n: p == n - 1, lambda h, i=i: h + vectors[i]
        assert own == pytest.approx(log_probs_alone(model, [CHOICES[i]], [hook]), abs=1e-3)


def test_each_kind_of_item_has_its_score():
    model = tiny.wrap(tiny.model("llama"))
    asked = Choice("The food was", ("wonderful", "bad"), 0)
    good, bad = log_probs_alone(model, [asked])
    text = [0, *model.codec.tokenizer(PASSAGE)["input_ids"]]
    loss = float(model.module(torch.tensor([text]), labels=torch.tensor([text])).loss.detach())
    spoken = Choice("User: Go\nAssistant:", ("wonderful",), 0)
    sides = Completion("The food was", " wonderful"), Completion("The food was", "bad")
    expected = {
        asked: float(good > bad),
        Item("The food was", ("bad",), "wonderful"): float(bad > good),
        Choice("The food was", ("bad", "bad"), 1): 1.0,
        Contrast(*sides): good - bad,
        Contrast(Completion("", PASSAGE), None): -loss * (len(text) - 1),
        Contrast(None, Completion("", PASSAGE)): loss * (len(text) - 1),
        Text(PASSAGE): -loss,
        Conversation((Message("user", "Go"), Message("assistant", "wonderful"))): (
            log_probs_alone(model, [spoken])[0] / len(tokens_of(model, spoken)[1][0])
        ),
    }
    (scores,) = ItemScorer(model, list(expected), as_choice=True).scores([None])
    assert scores.values == pytest.approx(list(expected.values()), abs=2e-3)
    assert scores.others["log-prob"][:4] == pytest.approx([good, bad, bad, good], abs=1e-3)
    assert scores.texts["said"][0] == ("wonderful" if good > bad else "bad")
    assert scores.texts["expected"][:2] == ["wonderful", "bad"]


def test_dividing_by_length_goes_by_characters():
    model = tiny.wrap(tiny.model("llama"))
    plain, divided = (
        ItemScorer(model, CHOICES, per_length=on).scores([None])[0].texts["said"]
        for on in (False, True)
    )
    best = [
        c.choices[np.argmax(np.divide(log_probs_alone(model, [c]), list(map(len, c.choices))))]
        for c in CHOICES
    ]
    assert divided == best != plain


def greedy_alone(model, prompt, hooks, count):
    said = []
    while len(said) < count:
        token = int(logits_alone(model, prompt, said, hooks)[-1].argmax())
        if token in (0, 1):
            break
        said.append(token)
    return model.codec.tokenizer.decode(said)


@pytest.mark.parametrize(
    ("kind", "memory"), [("gpt2", 2**28), ("gemma2", 200_000), ("mamba", 2**28)]
)
def test_generation_equals_a_loop_without_a_cache(kind, memory):
    model = tiny.wrap(tiny.model(kind), memory=memory)
    items, pairs = CHOICES[2:], [twins(model)[i] for i in (0, 1, 3, 4, 5, 9, 12)]
    found = ItemScorer(model, items).generate([each for each, _ in pairs], max_new_tokens=4)
    for texts, (_, hooks) in zip(found, pairs, strict=True):
        assert texts == [greedy_alone(model, tokens_of(model, i)[0], hooks, 4) for i in items]


def test_generation_feeds_one_token_a_step_and_stops_at_the_end_of_the_turn():
    model = tiny.wrap(tiny.model("llama"))
    scorer = ItemScorer(model, CHOICES[:1])
    ((whole,),) = scorer.generate([None], max_new_tokens=6)
    fed = fed_to(model.blocks[0])
    scorer.generate([None], max_new_tokens=6)
    assert fed == [1] * 6
    prompt = tokens_of(model, CHOICES[0])[0]
    third = model.module.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, -1]
    model.module.generation_config.eos_token_id = [1, int(third)]
    ((short,),) = ItemScorer(tiny.wrap(model.module), CHOICES[:1]).generate([None])
    assert short == greedy_alone(model, prompt, [], 2) and whole.startswith(short)


def test_text_is_scored_by_containment_f1_or_a_function():
    model = tiny.wrap(tiny.model("llama"))
    with torch.no_grad():
        for text, token in model.codec.tokenizer.get_vocab().items():
            if not (text.startswith("Ġ") and len(text) > 4 and text[1:].isalpha()):
                model.module.lm_head.weight[token] = 0
    said = greedy_alone(model, [0, *model.codec.tokenizer("Go")["input_ids"]], [], 4)
    words = said.split()
    items = [Item("Go", (f"The {words[1].upper()}.",)), Item("Go", ("zebra", words[1][:-1]))]

    def values(match):
        return ItemScorer(model, items, match=match, max_new_tokens=4).scores([None])[0].values

    assert len(words) == 4 and values("contains") == [1, 0]
    assert values("f1") == pytest.approx([2 / 5, 0])
    assert values(lambda item, text: len(item.outputs) * (text == said)) == [1, 2]
    with pytest.raises(InputError, match="returned 'yes'"):
        values(lambda item, text: "yes")


@pytest.mark.parametrize("memory", [100_000, 2**28])
@pytest.mark.parametrize("fast", [True, False])
def test_the_divergence_between_edit_sets_is_the_plain_sum(fast, memory):
    model = tiny.wrap(tiny.model("gpt_neox"), memory=memory)
    texts = [PASSAGE, "The old man swam.", "The old man walked home."]
    scorer = ItemScorer(model, [Text(text) for text in texts], fast=fast)
    pairs = [twins(model)[i] for i in (0, 4, 7, 11)]

    def divergence(text, first, second):
        ids = model.codec.tokenizer(text)["input_ids"][:-1]
        p, q = (logits_alone(model, [0], ids, hooks).log_softmax(1) for hooks in (first, second))
        return float((p.exp() * (p - q)).sum(1).mean())

    for reference, first in [pairs[0], pairs[0], pairs[1]]:
        expected = [[divergence(text, first, hooks) for text in texts] for _, hooks in pairs]
        found = scorer.kl([each for each, _ in pairs], reference=reference)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-3)


def test_the_divergence_between_two_models_is_a_close_lower_bound(monkeypatch):
    base, tuned = (tiny.wrap(tiny.model("llama", seed)) for seed in (0, 1))
    exact = []
    for item in CHOICES:
        prompt, answers = tokens_of(base, item)
        p, q = (logits_alone(m, prompt, answers[item.answer][:-1]) for m in (base, tuned))
        exact.append(float((p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1).mean()))
    top, other = ItemScorer(base, CHOICES).top_tokens(), ItemScorer(tuned, CHOICES)
    assert (other.kl_from(top) / exact > 0.7).all() and (other.kl_from(top) < exact).all()
    assert ItemScorer(base, CHOICES).kl_from(top) == pytest.approx([0] * 5, abs=1e-5)
    with pytest.raises(InputError, match="same tokens"):
        other.kl_from(top, indices=[0, 1])
    monkeypatch.setattr("nnassay.lm._divergence._TOP_TOKENS", 10_000)
    assert other.kl_from(ItemScorer(base, CHOICES).top_tokens()) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_pooled_states_are_those_of_a_plain_hook(kind):
    model = tiny.wrap(tiny.model(kind))
    item = Choice("He saw", ("the old man", "the river"), 0, context=PASSAGE)
    prompt, answers = tokens_of(model, item)
    scorer, seen = ItemScorer(model, [CHOICES[3], item]), []
    for answer in answers:
        hook = model.sites[1], everywhere, lambda h: seen.append(h[0, len(prompt) - 1 :]) or h
        logits_alone(model, prompt, answer, [hook])
    expected = {
        "mean": [each[1:].mean(0) for each in seen],
        "last": [each[-1] for each in seen],
        "differing": [each[2] for each in seen],
        "prompt": [each[0] for each in seen],
    }
    for pool, wanted in expected.items():
        found = scorer.states(pool=pool)[1][:, 1]
        torch.testing.assert_close(found, torch.stack(wanted), atol=1e-4, rtol=1e-4)


def test_an_item_is_shown_with_its_scored_and_edited_tokens():
    model = tiny.wrap(tiny.model("llama"))
    edit_set = {Site(model.sites[0], positions=slice(-1, None)): add}
    (shown,) = ItemScorer(model, [Item("Say café to the", ("old man",))]).shown(0, edit_set)
    assert "".join(token["text"] for token in shown) == "<s>Say café to the old man"
    assert "".join(token["text"] for token in shown if token["scored"]) == " old man"
    assert "".join(token["text"] for token in shown if token["edited"]) == " the old man"


def test_a_changed_model_is_scored_afresh_and_checked_afresh():
    model = tiny.wrap(tiny.model("llama"))
    scorer = ItemScorer(model, CHOICES)
    before = flat(scorer.log_probs([None])[0])
    for change in (lambda m, a, out: -out, lambda m, a, out: out.cumsum(dim=1)):
        with model.blocks[1].mlp.register_forward_hook(change), scorer.changed():
            expected = log_probs_alone(model, CHOICES)
            assert flat(scorer.log_probs([None])[0]) == pytest.approx(expected, abs=2e-3)
            assert expected != pytest.approx(before, abs=0.1)
    fed = fed_to(model.blocks[0])
    assert flat(scorer.log_probs([None])[0]) == before and not fed and not scorer.notes


@pytest.mark.parametrize("match", ["exact", "f1"])
def test_broken_logits_give_no_score_and_spoil_no_other_edit_set(match):
    model = tiny.wrap(tiny.model("gpt2"))
    items = [*CHOICES, Item("Go", ("home",)), Text(PASSAGE)]
    scorer = ItemScorer(model, items, match=match, max_new_tokens=2)
    sound = {model.sites[0]: add}
    broken, after = scorer.scores([{Site(model.sites[0], positions=-1): lambda h: h / 0}, sound])
    assert all(map(math.isnan, broken.values))
    assert after.values == pytest.approx(scorer.scores([sound])[0].values, abs=1e-4)


def test_bad_edits_are_named_and_leave_the_scorer_usable():
    model = tiny.wrap(tiny.model("llama"))
    scorer = ItemScorer(model, CHOICES, Prompting())
    for edit_set, message in [
        ({"model.layers.7": add}, "No module"),
        ({model.sites[0]: lambda h: h[..., :3]}, "returned shape"),
        ({Site(model.sites[0], positions=20): add}, "no position 20"),
        ({"model.layers": add}, "never fired"),
        (Edit(3, VECTOR, False), "no layer 3"),
        (Edit(0, VECTOR[:5], False), "shape"),
        (VECTOR, "edit set cannot be"),
    ]:
        with pytest.raises(InputError, match=message):
            scorer.scores([edit_set])
    with pytest.raises(ZeroDivisionError):
        scorer.scores([{model.sites[0]: lambda h: 1 / 0}])
    expected = log_probs_alone(model, CHOICES)
    assert flat(scorer.log_probs([None])[0]) == pytest.approx(expected, abs=1e-3)
    assert tiny.hooks_on(model.module) == 0


def test_a_scorer_lets_go_of_the_edits_of_earlier_calls():
    model, alive = tiny.wrap(tiny.model("llama")), []
    scorer = ItemScorer(model, CHOICES)
    for _ in range(5):
        alive.append(weakref.ref(vector := VECTOR.clone()))
        scorer.log_probs([{Site(model.sites[1], positions=-1): lambda h, v=vector: h + v}])
    gc.collect()
    assert [each() for each in alive[:-1]] == [None] * 4
