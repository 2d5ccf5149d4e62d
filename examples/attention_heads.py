"""Does ablating GPT-2's top 8 attention heads stop it copying, more than ablating 8 at random?"""

import torch
from transformers import AutoModelForCausalLM

import nnassay

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
shape = model.config.n_layer, model.config.n_head
HEADS = [nnassay.Site(f"transformer.h.{i}.attn.c_proj", side="input") for i in range(shape[0])]
torch.manual_seed(0)
tokens = torch.randint(model.config.vocab_size // 10, (100, 8)).repeat(1, 2)  # 8 tokens, twice


def copying_loss(model, batch):  # The claim is that ablation raises it, so higher is better.
    logits = model(batch[:, :-1], logits_to_keep=1).logits[:, 0]
    return torch.nn.functional.cross_entropy(logits, batch[:, -1], reduction="none")


def gated(gates):
    wide = gates.repeat_interleave(model.config.n_embd // shape[1], dim=1)
    return {site: gate.mul for site, gate in zip(HEADS, wide, strict=True)}


def top_heads(trial):  # A head's importance is the loss's gradient in a gate on its output.
    gates = torch.ones(shape, requires_grad=True)
    with nnassay.edit(trial.model, gated(gates)):
        (slope,) = torch.autograd.grad(copying_loss(trial.model, trial.fit).mean(), gates)
    return {"kept": slope > slope.flatten().kthvalue(8).values}


ours = nnassay.Arm("top", "treatment", fit=top_heads, apply=lambda t: gated(t.fitted["kept"]))
arms = [ours, ours.randomized("random")]
result = nnassay.experiment(model, tokens, arms, metric=copying_loss, margin=1, out="runs/heads")
print(result)
