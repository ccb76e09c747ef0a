"""Let a language model write the text for examples/language.toml. Real text of the kind that it will see is better."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, FOLDER = "HuggingFaceTB/SmolLM2-135M", Path(__file__).parent.parent / "out/data"

torch.manual_seed(0)
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
starts = tokenizer(["The", "In", "A", "When", "This", "How", "It", "For"] * 10, return_tensors="pt")
tokens = model.generate(**starts, do_sample=True, max_new_tokens=200, pad_token_id=tokenizer.eos_token_id)
texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)

FOLDER.mkdir(parents=True, exist_ok=True)
for name, part in ("train.txt", texts[8:]), ("test.txt", texts[:8]):
    (FOLDER / name).write_text("\n\n".join(part), encoding="utf-8")
    print(f"Wrote {len(part)} texts to {FOLDER / name}")
