"""Does Adagrad beat Adam, when each gets the same search over learning rates, in 5 seeds?"""

from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn

import nnassay

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))


def train(kind, trial):  # A seed gives both arms the same first weights and the same batches.
    x, y = trial.fit
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = kind(model.parameters(), lr=trial.setting["lr"])
    for batch in torch.randint(len(x), (100, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model


arms = [
    nnassay.Arm("adagrad", "treatment", apply=partial(train, torch.optim.Adagrad)),  # or yours
    nnassay.Arm("adam", "baseline", apply=partial(train, torch.optim.Adam)),
]
result = nnassay.experiment(
    None,
    (pixels.float() / 16, labels),
    arms,
    search={"lr": [0.003, 0.01, 0.03, 0.1, 0.3]},
    seeds=5,
    margin=0.02,
    out="runs/optimizer",
)
print(result)
