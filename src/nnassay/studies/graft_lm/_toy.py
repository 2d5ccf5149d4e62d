"""Toy language models whose weights are written down, with a task vector planted in them.

Block 0 averages a flag that past-tense words carry, and writes it along one direction: the task
vector. Block 1 fetches the previous word, which the head repeats. Its MLP turns that into the
past tense, but only when the state points along the task vector. So examples and the vector
both switch the task on, and a push in any other direction does not.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from nnassay._seeds import derive_seed
from nnassay.data import Task, bank_prose, bank_tasks, load_task
from nnassay.sites import preserved, usable_device

SHOTS = 3
FLAG, TASK = 0, 1
"""The first two dimensions of the residual stream."""

_ITEMS = 60
_HEAD = 32


def task() -> Task:
    """A few of the built-in past tenses."""
    morph = load_task("morph")
    return replace(morph, items=morph.items[:_ITEMS])


@cache
def tokenizer() -> Any:
    """One token for each word of the task and of the bank."""
    cutter = pre_tokenizers.Split(Regex(r"\w+|->|[^\w ]"), "removed", invert=True)
    items = [item for each in (task(), *bank_tasks()) for item in each.items]
    text = " ".join([*bank_prose(), *(" ".join([i.input, "->", *i.outputs, "\n"]) for i in items)])
    words = ["<s>", "<unk>", *sorted({word for word, _ in cutter.pre_tokenize_str(text)})]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = cutter
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>")


def placed(name: str, code: int, device: Any, dtype: Any) -> tuple[Any, Any]:
    """`planted`, where the study's settings say. The graft refuses any that are wrong."""
    model, words = planted(name, code=code)
    kind = getattr(torch, str(dtype), None)
    return model.to(usable_device(device), kind if isinstance(kind, torch.dtype) else None), words


def planted(name: str, *, code: int) -> tuple[Any, Any]:
    """A two-block Llama and its tokenizer.

    Args:
        name: Also seeds the words' codes.
        code: The size of a word's code. The stream holds three: the word's own, the previous
            word's, and that of the verb to give the past tense of.
    """
    words, width = tokenizer(), 2 + 3 * code
    own, previous, verb = (slice(2 + i * code, 2 + (i + 1) * code) for i in range(3))
    verbs, pasts = torch.tensor(
        [words.convert_tokens_to_ids([item.input, item.outputs[0]]) for item in task().items]
    ).T
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=code,
        num_hidden_layers=2,
        num_attention_heads=1,
        head_dim=_HEAD,
        attention_bias=True,
        mlp_bias=True,
        bos_token_id=words.bos_token_id,
        eos_token_id=None,
        name_or_path=name,
    )
    with preserved(), torch.no_grad():
        model = LlamaForCausalLM(config)
        for path, parameter in model.named_parameters():
            parameter.fill_(1 if "norm" in path else 0)
        generator = torch.Generator().manual_seed(derive_seed(name))
        codes = torch.nn.functional.normalize(torch.randn(len(words), code, generator=generator))
        model.model.embed_tokens.weight[:, own] = codes
        model.model.embed_tokens.weight[pasts, FLAG] = 1
        model.lm_head.weight[:, previous] = codes
        model.lm_head.weight[pasts, verb] = codes[verbs]

        # A norm leaves a state of length sqrt(width), which each reading weight divides out.
        read, same = width**-0.5, torch.eye(code)
        first, second = model.model.layers
        first.self_attn.v_proj.weight[0, FLAG] = read
        first.self_attn.o_proj.weight[TASK, 0] = 25

        # Constant keys, and queries turned back by one position's rotation, peak one token back.
        angles = model.model.rotary_emb.inv_freq
        second.self_attn.k_proj.bias[: _HEAD // 2] = 1
        second.self_attn.q_proj.bias[:] = 100 * torch.cat([angles.cos(), -angles.sin()])
        second.self_attn.v_proj.weight[:code, own] = read * same
        second.self_attn.o_proj.weight[previous, :code] = same

        # The gate opens where the state's cosine with the task vector passes 0.75.
        second.mlp.gate_proj.weight[:, TASK] = 20 * read
        second.mlp.gate_proj.bias[:] = -15
        second.mlp.up_proj.weight[:, previous] = read * same
        second.mlp.down_proj.weight[verb] = 4 * same
    return model.eval(), words
