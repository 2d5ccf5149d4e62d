"""Does pruning the smallest 80% of the weights beat pruning as many at random?"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import nnassay

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
x = pixels.float() / 16
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
for _ in range(200):  # On the first 1,000 images. The experiment gets the rest.
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[:1000]), labels[:1000]).backward()
    optimizer.step()
WEIGHTS = {name: w for name, w in model.named_parameters() if w.ndim == 2}


def keep_top(score):
    scores = {name: score(weight) for name, weight in WEIGHTS.items()}
    cut = torch.cat([each.flatten() for each in scores.values()]).quantile(0.8)
    return {name: each > cut for name, each in scores.items()}


def prune(trial):
    masked = {name: WEIGHTS[name] * mask for name, mask in trial.fitted.items()}
    return lambda images: torch.func.functional_call(model, masked, images)


ours = nnassay.Arm("magnitude", "treatment", fit=lambda _: keep_top(torch.abs), apply=prune)
random = nnassay.Arm("random", "baseline", fit=lambda _: keep_top(torch.rand_like), apply=prune)
same_sparsity = ours.randomized("random, at each layer's sparsity")
arms = [ours, random, same_sparsity, nnassay.Arm("unpruned", "positive")]
result = nnassay.experiment(model, {"test": (x[1000:], labels[1000:])}, arms, out="runs/pruning")
print(result)
