"""Open a checkpoint in a new process and use it: python examples/classify.py out/distilbert"""

import sys

from transformers import pipeline

import sparseframe as sf
import sparseframe.hf

folder = sys.argv[1]
classify = pipeline("text-classification", folder)
texts = ["A delight from start to finish.", "Two hours that I will never get back."]

sparse = sum(isinstance(module, sf.SparseLinear) for module in classify.model.modules())
print(f"\nLoaded {folder} with {sparse} sparse layers:")
for text, result in zip(texts, classify(texts), strict=True):
    print(f"  {result['label']}  {text}")
