"""Turn a folder of photos into the inputs for examples/vision.toml: python examples/pack_images.py FOLDER

It needs Pillow. One photo in five is held back for evaluation.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent.parent / "out/data"


def pixels(path):
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))
    return np.asarray(square, np.float32).transpose(2, 0, 1) / 127.5 - 1  # the range that this model was trained on


if len(sys.argv) != 2:
    sys.exit(__doc__)
paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
if len(paths) < 5:
    sys.exit(f"{sys.argv[1]} has {len(paths)} JPEG or PNG files, and at least 5 are needed")
FOLDER.mkdir(parents=True, exist_ok=True)
for name, is_held_back in ("train.safetensors", False), ("test.safetensors", True):
    part = [pixels(path) for k, path in enumerate(paths) if (k % 5 == 4) == is_held_back]
    save_file({"pixel_values": np.ascontiguousarray(part)}, FOLDER / name)
    print(f"Wrote {len(part)} images to {FOLDER / name}")
