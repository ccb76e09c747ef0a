"""Train a small recommender with sparse gradients, and take its tables to 4 bits: python examples/recommend.py [FOLDER]

It predicts whether a shopper likes an item, from ten items that they liked. The shoppers are made up: each has a taste,
and likes the items that point the same way.
"""

import sys

import torch
from torch import nn

import sparseframe as sf

ITEMS, WIDTH = 2000, 32
torch.manual_seed(0)
TRAITS = torch.randn(ITEMS, 4)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.EmbeddingBag(ITEMS, WIDTH, mode="mean", sparse=True)
        self.item = nn.Embedding(ITEMS, WIDTH, sparse=True)
        for table in self.history, self.item:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, liked, item):
        return (self.history(liked) * self.item(item)).sum(-1)


def shoppers(count):
    """What each liked among 100 items that they saw, one more item, and whether they like that."""
    seen = torch.randint(ITEMS, (count, 101))
    appeal = (TRAITS[seen] * torch.randn(count, 1, 4)).sum(-1)
    return seen.gather(1, appeal[:, :100].topk(10).indices), seen[:, 100], appeal[:, 100] > 0


def accuracy(model, liked, item, likes):
    return ((model(liked, item) > 0) == likes).float().mean()


model, test = Recommender(), shoppers(10_000)
optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.03)
for _ in range(200):
    liked, item, likes = shoppers(1024)
    nn.functional.binary_cross_entropy_with_logits(model(liked, item), likes.float()).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"Accuracy in float32: {accuracy(model, *test):.1%}")

report = sf.quantize(model, "embedding_bag", bits=4, options={"search": True})
print(report)
folder = sys.argv[1] if sys.argv[1:] else "out/recommender"
print(sf.save(report.model, folder))
print(f"Accuracy of the saved model: {accuracy(sf.load(folder, model=Recommender()), *test):.1%}")
