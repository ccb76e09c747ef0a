"""Train a small convolutional network on scikit-learn's digits, prune it to 2:4 and fine-tune it. No download."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import sparseframe as sf

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
train_images, test_images, train_labels, test_labels = train_test_split(images, labels, test_size=0.3, random_state=0)

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(8, 16, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(256, 32),
    nn.ReLU(),
    nn.Linear(32, 10),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def train(epochs):
    for _ in range(epochs):
        for batch in torch.randperm(len(train_images)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch]).backward()
            optimizer.step()


@torch.no_grad()
def accuracy():
    return (model(test_images).argmax(1) == test_labels).float().mean().item()


train(20)
dense = accuracy()

print(sf.prune(model, "2:4").summary())
pruned = accuracy()

sf.keep_masks(model, optimizer)
train(10)

print(f"After fine-tuning, {sf.check_masks(model)}.")
print(f"dense       {dense:.1%}")
print(f"pruned      {pruned:.1%}")
print(f"fine-tuned  {accuracy():.1%}")
