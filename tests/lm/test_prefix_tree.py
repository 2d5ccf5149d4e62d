"""The prefix tree and its preflight, against one prompt at a time under a plain hook."""

import pytest
import tiny
import torch

from nnassay.lm import Edit, preflight, states_at
from nnassay.lm._edit_sets import Case, EditReader, Edits
from nnassay.lm._passes import PlainPasses, _logits
from nnassay.lm._prefix_tree import PrefixTree

PROMPTS = [(0, 40, 41), (0, *range(50, 66)), (0, 90), (0, 7, 8, 9, 10, 11)]


def alone(model, prompt, draft, edit):
    """One prompt with a hook of its own: no batch, no padding, no cache, and none of our code."""

    def patch(module, args, output):
        hidden = (output[0] if isinstance(output, tuple) else output)[0, len(prompt) - 1]
        hidden.copy_(edit.vector if edit.replace else hidden + edit.vector)

    with model.blocks[edit.layer].register_forward_hook(patch):
        return model.module(torch.tensor([prompt + draft])).logits[0, len(prompt) - 1 :]


def cases_of(model, prompts, drafts, edits):
    read = [EditReader(model, 40).for_items(edit, [0], 1)[0] for edit in edits]
    return [Case(p, d, each) for each in read for p, d in zip(prompts, drafts, strict=True)]


@pytest.mark.parametrize("kind", tiny.FAST)
@pytest.mark.parametrize("attention", [None, "eager"])
def test_both_paths_give_the_logits_of_a_plain_hook(kind, attention):
    """Few tokens share a pass across layers, and many do not. Some drafts leave what is cached."""
    model = tiny.wrap(tiny.model(kind, attn_implementation=attention))
    vectors = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    some, cached = torch.tensor([0, 5, 599]), [(21, 22, 23), (21, 99), (), (21,)]
    with model.running():
        tree = PrefixTree(model)
        for layers, drafts in [((2, 2), cached), ((1, 1), cached), ((2, 0), [(21, 22, 23)] * 4)]:
            edits = [Edit(layers[0], vectors[0], True), Edit(layers[1], vectors[1], False)]
            own = list(zip(PROMPTS, drafts, strict=True))
            expected = torch.cat([alone(model, *each, edit) for edit in edits for each in own])
            for engine, repeats, among in [
                (tree, 1, None),
                (tree, 5, some),
                (PlainPasses(model), 1, some),
            ]:
                tree.hold([Case(*each, Edits()) for each in zip(PROMPTS, cached, strict=True)])
                found = _logits(engine, cases_of(model, PROMPTS, drafts, edits * repeats), among)
                wanted = expected if among is None else expected[:, among]
                torch.testing.assert_close(found, wanted.repeat(repeats, 1), atol=2e-4, rtol=0)
    assert tiny.hooks_on(model.module) == 0


def test_a_shared_opening_runs_once_and_changes_no_logit():
    model = tiny.wrap(tiny.model("gemma2"))
    opening, draft, fed = (0, *range(100, 160)), (21, 22), []
    prompts = [opening + rest for rest in ((5,), (5, 6, 7, 8, 9, 10), (11, 12))]
    edit = Edit(1, torch.linspace(-1, 1, 32), False)
    with model.running():
        with model.blocks[0].register_forward_pre_hook(lambda _, args: fed.append(args[0].shape)):
            found = _logits(PrefixTree(model), cases_of(model, prompts, [draft] * 3, [edit]))
        expected = torch.cat([alone(model, prompt, draft, edit) for prompt in prompts])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert fed == [(1, 69, 32), (2, 4, 32)]


@pytest.mark.parametrize("memory", [20_000, 2**28])
@pytest.mark.parametrize("repeats", [1, 20])
def test_an_answer_grows_a_token_at_a_time_on_the_edited_keys(memory, repeats):
    """Many cases skip the lower blocks, and the few that follow them do not."""
    model, fed = tiny.wrap(tiny.model("llama"), memory=memory), []
    vectors = torch.randn(repeats, 32, generator=torch.Generator().manual_seed(0))
    edits = [Edit(1, vector, False) for vector in vectors]
    cases = cases_of(model, PROMPTS, [()] * 4, edits)
    with model.running():
        tree = PrefixTree(model)
        _logits(tree, cases)
        for draft in ((21,), (21, 22)):
            with model.blocks[2].register_forward_pre_hook(lambda _, a: fed.append(a[0].shape[:2])):
                found = _logits(tree, [case._replace(more=draft) for case in cases[:4]])
            expected = torch.cat([alone(model, prompt, draft, edits[0]) for prompt in PROMPTS])
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert memory < 2**28 or fed == [(4, 1), (4, 1)]


@pytest.mark.parametrize("kind", tiny.FAST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_preflight_accepts_the_fast_path(kind, dtype):
    model = tiny.wrap(tiny.model(kind).to(dtype))
    with model.running():
        checked = preflight(model, PROMPTS, (21, 22))
    assert checked.obstacle is None
    assert checked.no_op_error < (1e-4 if dtype == torch.float32 else 0.3)


@pytest.mark.parametrize("kind", tiny.FAST)
def test_a_model_wide_enough_for_other_kernels_gives_the_same_logits(kind, monkeypatch):
    monkeypatch.setattr("nnassay.lm._kernels._LINEARS", (torch.nn.functional.linear, torch.addmm))
    model = tiny.wrap(tiny.model(kind, hidden_size=256, initializer_range=0.05))
    with model.running():
        for name, parameter in model.module.named_parameters():
            if name.endswith("bias"):
                parameter.copy_(torch.linspace(-1, 1, len(parameter)))
        ids = model.pad(PROMPTS)
        expected = model.module(input_ids=ids).logits
        torch.testing.assert_close(model.run(input_ids=ids).logits, expected, atol=1e-4, rtol=0)
        assert preflight(model, PROMPTS, (21, 22)).obstacle is None


def test_the_quick_gelu_leaves_a_hooked_one_alone_and_the_model_as_it_was():
    model = tiny.wrap(tiny.model("gpt2", hidden_size=256, initializer_range=0.2))
    parts, ids = list(model.module.modules()), model.pad(PROMPTS)
    with model.running(), model.blocks[1].mlp.act.register_forward_hook(lambda m, a, out: -out):
        expected = model.module(input_ids=ids).logits
        torch.testing.assert_close(model.run(input_ids=ids).logits, expected, atol=1e-3, rtol=0)
        model.run_blocks(0, input_ids=ids)
    assert list(model.module.modules()) == parts


def test_the_preflight_refuses_a_model_without_keys_and_values():
    model = tiny.wrap(tiny.model("mamba"))
    blocks = list(model.blocks)
    with model.running():
        checked = preflight(model, PROMPTS, (21, 22))
    assert checked.obstacle and checked.no_op_error < 1e-4
    assert list(model.blocks) == blocks and tiny.hooks_on(model.module) == 0


def test_the_preflight_refuses_a_fast_path_that_runs_but_is_wrong():
    """This model mixes positions outside attention, where no cache sees it."""
    model = tiny.wrap(tiny.model("llama"))
    model.blocks[1].mlp.register_forward_hook(lambda module, args, out: out.cumsum(dim=1))
    with model.running():
        checked = preflight(model, PROMPTS, (21, 22))
    assert "logits were off" in checked.obstacle and checked.no_op_error < 1e-4


def test_the_preflight_sees_a_model_that_is_not_repeatable():
    model = tiny.wrap(tiny.model("llama"))
    model.blocks[2].mlp.register_forward_hook(lambda m, args, out: out + torch.randn_like(out))
    with model.running():
        assert preflight(model, PROMPTS, (21, 22)).no_op_error > 0.01


@pytest.mark.parametrize("memory", [1, 2**28])
def test_states_equal_the_models_own_hidden_states(memory):
    model = tiny.wrap(tiny.model("llama"), memory=memory)
    texts = [(prompt, [1, len(prompt) - 1]) for prompt in [*PROMPTS, PROMPTS[1][:-1]]]
    with model.running():
        found = states_at(model, texts)
        for layer in (0, 1):
            expected = [
                model.module(torch.tensor([ids]), output_hidden_states=True).hidden_states[
                    layer + 1
                ]
                for ids, _ in texts
            ]
            rows = [
                each[0, positions] for each, (_, positions) in zip(expected, texts, strict=True)
            ]
            torch.testing.assert_close(found[layer], torch.cat(rows), atol=1e-4, rtol=0)
