"""SmolLM2's vector beside the `steering-vectors` package's, and its GGUF file in llama.cpp.

The package needs transformers 4, so it runs in an environment of its own, whose interpreter
`STEERING_VECTORS_PYTHON` names. benchmarks/peers.py makes one. `llama-debug` must be on the PATH.
"""

import json
import os
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as tf

import nnassay
from nnassay.assays.steer._design import SteerConfig
from nnassay.assays.steer._items import read_inputs
from nnassay.data import Completion, Contrast, load_task

pytestmark = pytest.mark.peer

NAME, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 25
SETTINGS = {"layers": LAYER, "direction": "toward", "max_fit": 8, "max_select": 2, "max_test": 4}
SETTINGS |= {"neutral_tokens": 16, "max_new_tokens": 4, "budget": 0.3}
THEIRS = """
import json, sys, numpy, steering_vectors, transformers
name, layer, pairs, out = json.load(sys.stdin)
found = steering_vectors.train_steering_vector(
    transformers.AutoModelForCausalLM.from_pretrained(name),
    transformers.AutoTokenizer.from_pretrained(name),
    [tuple(pair) for pair in pairs], layers=[layer], read_token_index=-2,
)
numpy.save(out, found.layer_activations[layer].numpy())
"""


def questions():
    for i, item in enumerate(load_task("sentiment").as_contrasts().items):
        words = [item.positive.response, item.negative.response][:: -1 if i % 2 else 1]
        asked = f"{item.question}\n(A) {words[0]}\n(B) {words[1]}"
        yield Contrast(*(Completion(asked, f"({k})") for k in ("BA" if i % 2 else "AB")))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("artifacts")
    pair = (
        tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval(),
        tf.AutoTokenizer.from_pretrained(NAME),
    )
    result = nnassay.steer(pair, list(questions()), progress=False, **SETTINGS)
    for name in ("fit.safetensors", "vector.safetensors", "vector.gguf"):
        (out / name).write_bytes(result._files[f"artifacts/{name}"])
    return *pair, out


@pytest.mark.skipif("STEERING_VECTORS_PYTHON" not in os.environ, reason="needs steering-vectors")
def test_the_mean_difference_is_that_of_the_steering_vectors_package(run, tmp_path):
    _, tokenizer, artifacts = run

    def chat(side):
        turns = [{"role": "user", "content": side.prompt}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return f"{asked}{side.response})"

    fit = read_inputs(list(questions()), None, None, None, SteerConfig(**SETTINGS)).splits.fit
    pairs = [(chat(item.positive), chat(item.negative)) for item in fit.read()]
    subprocess.run(
        [os.environ["STEERING_VECTORS_PYTHON"], "-c", THEIRS],
        input=json.dumps([NAME, LAYER, pairs, str(tmp_path / "theirs.npy")]),
        text=True,
        check=True,
    )
    theirs = torch.from_numpy(np.load(tmp_path / "theirs.npy"))
    ours = safetensors.torch.load_file(artifacts / "fit.safetensors")["vector"][0, 0]
    error = float((ours - theirs).norm() / theirs.norm())
    print(json.dumps({"peer": "steering-vectors", "relative_error": error}))
    assert error < 1e-3


def write_gguf(model, tokenizer, path):
    """A Llama in float32. llama.cpp rotates adjacent coordinates, and transformers far ones."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(256)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
def test_the_gguf_file_moves_llama_cpp_as_the_vector_moves_our_model(run, tmp_path):
    model, tokenizer, artifacts = run
    prompt = "The weather on the coast that morning was"
    write_gguf(model, tokenizer, tmp_path / "model.gguf")
    (vector,) = safetensors.torch.load_file(artifacts / "vector.safetensors").values()

    def theirs(*flags):
        words = ["llama-debug", "-m", tmp_path / "model.gguf", "-p", prompt, "-t", "1", *flags]
        words += ["--save-logits", "--logits-output-dir", tmp_path, "-ctk", "f32", "-ctv", "f32"]
        subprocess.run([*words, "-fa", "off"], check=True, capture_output=True)
        logits = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
        return torch.from_numpy(logits).log_softmax(0)

    def ours(layer, strength):
        site = nnassay.Site(f"model.layers.{layer}", positions=slice(1, None))
        with torch.no_grad(), nnassay.edit(model, {site: lambda h: h + strength * vector}):
            return model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].log_softmax(0)

    moved = theirs("--control-vector", artifacts / "vector.gguf") - theirs()
    errors = {
        layer: float((ours(layer, 1) - ours(layer, 0) - moved).norm() / moved.norm())
        for layer in (LAYER - 1, LAYER, LAYER + 1)
    }
    size = float(moved.square().mean().sqrt())
    print(json.dumps({"peer": "llama.cpp", "rms_shift": size, "relative_errors": errors}))
    assert errors.pop(LAYER) < 0.02 and min(errors.values()) > 0.1
