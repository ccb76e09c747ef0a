"""Runs the guides as they are written, on their real models, in a scratch folder.

python benchmarks/guides.py [--pictures FOLDER] [NAME ...]

FOLDER holds calibration/ and evaluation/. A TOML block is saved under the name in its first line.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(page, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, source in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "toml":
            (folder / source.splitlines()[0].removeprefix("# ")).write_text(source)
        else:
            command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
            subprocess.run([*command, source], cwd=folder, env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    for name in arguments.names or sorted(page.stem for page in ROOT.glob("docs/guides/*.md")):
        if name == "pictures" and arguments.pictures is None:
            print("pictures: not run, since it needs --pictures")
            continue
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(ROOT / "examples", Path(scratch, "examples"))
            if name == "pictures":
                Path(scratch, "pictures").symlink_to(arguments.pictures.absolute())
            run(ROOT / f"docs/guides/{name}.md", Path(scratch))
        print(f"{name}: ran in {(time.monotonic() - start) / 60:.1f} minutes\n", flush=True)


if __name__ == "__main__":
    main()
