"""A save replaces the earlier checkpoint whole or not at all, and touches nothing else."""

import sys

import pytest
import torch

import sparseframe as sf
from support import compressed_mlp, mlp, run_script

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


class Tokenizer:
    def __init__(self, **files):
        self.files = files

    def save_pretrained(self, folder):
        for name, text in self.files.items():
            (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@posix_only
def test_a_save_that_is_killed_at_any_point(tmp_path):
    source = """
        import itertools, os, pathlib, signal, sys, torch, sparseframe as sf
        from support import compressed_mlp, mlp
        from checkpoint.test_safe_saving import Tokenizer

        torch.set_num_threads(1)
        models, x = {"old": compressed_mlp(), "new": compressed_mlp()}, torch.randn(24)
        for moment in itertools.count():
            folder = pathlib.Path(sys.argv[1], str(moment))
            sf.save(models["old"], folder, tokenizer=Tokenizer(vocabulary="old"))
            (folder / "notes").write_text("mine")
            if os.fork() == 0:
                events = itertools.count()

                def kill(event, _):
                    if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(events) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

                sys.addaudithook(kill)
                sf.save(models["new"], folder, tokenizer=Tokenizer(vocabulary="new"))
                os._exit(0)
            if os.wait()[1] == 0:
                break
            output = sf.load(folder, model=mlp())(x)
            which = (folder / "vocabulary").read_text()
            assert torch.equal(output, models[which](x))
            sf.save(models["old"], folder)
            own = "README.md", "sparseframe.json", "sparseframe.safetensors"
            assert set(os.listdir(folder)) == {"notes", "vocabulary", *own}
            print(which)
    """
    outcomes = run_script(source, tmp_path).split()
    assert set(outcomes) == {"old", "new"}
    assert outcomes == sorted(outcomes, reverse=True)


@posix_only
@pytest.mark.parametrize("function", ["save", "export"])
def test_a_full_disk(tmp_path, function):
    getattr(sf, function)(compressed_mlp(), tmp_path / "earlier")
    before = contents(tmp_path)
    source = """
        import resource, sys, torch, sparseframe as sf

        function = getattr(sf, sys.argv[2])
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for name in "earlier", "new/folder":
            try:
                function(torch.nn.Linear(100, 100), f"{sys.argv[1]}/{name}")
            except sf.CheckpointError as error:
                print(error)
    """
    assert run_script(source, tmp_path, function).count("File too large") == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["vocabulary", "sparseframe.safetensors", "sparseframe.json"])
def test_a_file_of_the_user_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(sf.CheckpointError, match=name):
        sf.save(mlp(), tmp_path, tokenizer=Tokenizer(vocabulary="ours"))
    assert contents(tmp_path) == {name: b"mine"}


def test_only_unedited_files_of_the_earlier_save_are_removed(tmp_path):
    sf.save(mlp(), tmp_path, tokenizer=Tokenizer(stale="1", edited="1"))
    (tmp_path / "edited").write_text("mine")
    (tmp_path / "notes").mkdir()
    sf.save(mlp(), tmp_path)
    assert (tmp_path / "stale").exists()
    sf.save(mlp(), tmp_path, tokenizer=Tokenizer(new="2"))
    assert set(contents(tmp_path)) == {
        "edited",
        "new",
        "notes",
        "README.md",
        "sparseframe.json",
        "sparseframe.safetensors",
    }


def test_saving_over_the_checkpoint_that_a_model_came_from(tmp_path):
    sf.save(compressed_mlp(), tmp_path)
    model, x = sf.load(tmp_path, model=mlp()), torch.randn(24)
    expected = model(x)
    sf.save(mlp(), tmp_path)
    assert torch.equal(model(x), expected)


def test_a_file_where_the_folder_should_be(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(sf.CheckpointError, match="not a folder"):
        sf.save(mlp(), tmp_path / "file")


def test_a_file_that_the_user_has_replaced_is_theirs(tmp_path):
    sf.export(mlp(), tmp_path)
    (tmp_path / "model.safetensors").write_text("fine-tuned")
    before = contents(tmp_path)
    with pytest.raises(sf.CheckpointError, match="changed since"):
        sf.export(mlp(), tmp_path)
    with pytest.raises(sf.CheckpointError, match="cannot share a folder"):
        sf.save(mlp(), tmp_path)
    assert contents(tmp_path) == before


def test_damaged_weights_can_be_saved_over(tmp_path):
    model = mlp()
    sf.save(model, tmp_path)
    (tmp_path / "sparseframe.safetensors").write_text("damaged")
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, model=mlp())[0].weight, model[0].weight)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sf.save(mlp(), "~/model").path == tmp_path / "model"
    for mistake in lambda: sf.save(mlp(), ""), lambda: sf.save("folder", mlp()), lambda: sf.load(mlp(), "folder"):
        with pytest.raises(sf.ConfigError, match="expected"):
            mistake()
