"""Tiny random models and tokenizers, built from configs so that no test downloads anything."""

import copy
from functools import cache

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from nnassay.data import bank_prose, load_task
from nnassay.lm import source_of

VOCABULARY = 600
_SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": (tf.GPT2Config, {}),
    "llama": (tf.LlamaConfig, _GROUPED),
    "gpt_neox": (tf.GPTNeoXConfig, {"intermediate_size": 48}),
    "qwen2": (tf.Qwen2Config, _GROUPED),
    # The window is shorter than the prompts, and the cap low enough to bend the logits.
    "gemma2": (
        tf.Gemma2Config,
        _GROUPED | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    ),
    "mamba": (tf.MambaConfig, {"state_size": 4}),
}
FAST = ["gpt2", "llama", "gpt_neox", "qwen2", "gemma2"]


@cache
def _trained_bpe(sentencepiece):
    core = Tokenizer(models.BPE(unk_token="<unk>" if sentencepiece else None))
    if sentencepiece:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<unk>"],
        initial_alphabet=[] if sentencepiece else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pairs = [f" {item.input} -> {item.outputs[0]}\n" for item in load_task("morph").items]
    core.train_from_iterator([*bank_prose(), *pairs], trainer)
    return core.to_str()


def tokenizer(*, adds_bos=False, sentencepiece=False, **options):
    core = Tokenizer.from_str(_trained_bpe(sentencepiece))
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    options = {"bos_token": "<s>", "eos_token": "</s>"} | options
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def model(kind="gpt2", seed=0, **changes):
    config_class, extra = CONFIGS[kind]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return tf.AutoModelForCausalLM.from_config(config_class(**_SHAPE | extra | changes)).eval()


def wrap(module, words=None, memory=2**28):
    return source_of((module, words or tokenizer()), "model", None, None).load(memory)


def rotated(llama, seed=0):
    """A Llama of the same function, with its residual stream rotated; and the rotation."""
    twin = copy.deepcopy(llama)
    twin.config.name_or_path = "rotated"
    width = twin.config.hidden_size
    q = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(seed)))[0]

    def fold(norm, *readers):
        for reader in readers:
            reader.weight.copy_(reader.weight * norm.weight @ q)
        norm.weight.fill_(1)

    with torch.no_grad():
        twin.model.embed_tokens.weight.copy_(twin.model.embed_tokens.weight @ q)
        for block in twin.model.layers:
            attention, mlp = block.self_attn, block.mlp
            fold(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
            fold(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
            for writer in (attention.o_proj, mlp.down_proj):
                writer.weight.copy_(q.T @ writer.weight)
        fold(twin.model.norm, twin.lm_head)
    return twin, q


def hooks_on(module):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())
