"""Load a checkpoint in a new process and use it: python examples/classify.py out/distilbert"""

import sys

import torch
from transformers import AutoTokenizer

import sparseframe as sf

folder = sys.argv[1]
model, tokenizer = sf.load(folder), AutoTokenizer.from_pretrained(folder)
texts = ["A delight from start to finish.", "Two hours that I will never get back."]
with torch.no_grad():
    classes = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(-1)

sparse = sum(isinstance(module, sf.SparseLinear) for module in model.modules())
print(f"\nLoaded {folder} with {sparse} sparse layers:")
for text, number in zip(texts, classes.tolist(), strict=True):
    print(f"  {model.config.id2label[number]}  {text}")
