"""Can a narrow digit classifier that never saw a 7 borrow it from a wide one that did?"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import nnassay

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
old, seven = torch.arange(len(labels)) % 2 == 0, labels == 7


def classifier(width, chosen):
    layers = [nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * width, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in chosen.nonzero()[torch.randint(int(chosen.sum()), (300, 32)), 0]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model


def stratum(chosen):  # Test on images that neither model trained on.
    splits = {"fit": chosen & old, "test": chosen & ~old}
    return {name: (images[kept], labels[kept]) for name, kept in splits.items()}


donor, recipient = classifier(24, old), classifier(12, old & ~seven)
result = nnassay.graft_activations(
    donor, recipient, site="3", target=stratum(seven), control=stratum(~seven)
)
print(result)  # No graft transfers: the recipient's head has learned never to say 7.
