"""Threads, forks and the disk cache."""

import ctypes
import ctypes.util
import errno
import mmap
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch

import sparseframe as sf
import sparseframe_layouts
from sparseframe import openmp
from sparseframe.kernels import Kernel
from support import assert_linear, pruned_linear, run_script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

LAYER = """
import sys, torch, sparseframe as sf
from support import assert_linear, pruned_linear

dense = pruned_linear(512, 512, "2:4")
layer = sf.SparseLinear.from_dense(dense, "nm")

def call():
    assert_linear(layer, dense, torch.randn(4, 512))
"""


@pytest.mark.parametrize("pool", [False, True], ids=["openmp", "pool"])
def test_python_threads_share_a_layer(pool, threads, monkeypatch):
    threads(2)
    if pool:
        monkeypatch.setattr(openmp, "RUNTIME", None)
    dense = pruned_linear(300, 400, 0.8)
    layer = sf.SparseLinear.from_dense(dense, "csr")
    inputs = [torch.randn(rows, 400) for rows in [1, 7, 64, 130] * 20]
    with ThreadPoolExecutor(3) as executor:
        assert len(list(executor.map(lambda x: assert_linear(layer, dense, x), inputs))) == 80


@pytest.mark.parametrize(("layout", "pattern"), [("csr", 0.8), ("nm", "2:4")])
def test_the_result_does_not_depend_on_the_thread_count(layout, pattern, threads):
    layer, x, results = sf.SparseLinear.from_dense(pruned_linear(700, 400, pattern), layout), torch.randn(69, 400), []
    for count in 1, 2, 5:
        threads(count)
        results.append(layer(x))
    assert all(torch.equal(result, results[0]) for result in results)


def at_the_end_of_a_page(tensor):
    """A copy that is followed by memory which cannot be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return whole[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@linux_only
@pytest.mark.parametrize(("layout", "pattern"), [("csr", 0.8), ("nm", "2:4")])
def test_kernels_read_nothing_past_their_tensors(layout, pattern):
    dense = pruned_linear(131, 197, pattern)
    layer = sf.SparseLinear.from_dense(dense, layout)
    for tensor in *layer.parameters(), *layer.buffers():
        tensor.data = at_the_end_of_a_page(tensor.data)
    for rows in *range(1, 19), 31, 63, 64, 127:
        assert_linear(layer, dense, at_the_end_of_a_page(torch.randn(rows, 197)))


@linux_only
def test_forked_workers_survive():
    source = """
torch.set_num_threads(2)
call()

class Calls(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        call()
        return index

print(sum(torch.utils.data.DataLoader(Calls(), num_workers=2, multiprocessing_context="fork", timeout=60)).item())

import os, signal
x = torch.randn(4, 512)
expected = layer(x).tolist()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(layer(x).tolist() != expected)
print(os.wait()[1])
"""
    assert run_script(LAYER + source).split() == ["6", "0"]


@linux_only
def test_a_worker_that_is_forked_after_a_load_has_all_threads(tmp_path):
    """As under gunicorn --preload. At the first fork, the parent has run torch's threads, and no kernel."""
    model = torch.nn.Sequential(pruned_linear(512, 512, 0.9), torch.nn.GELU())
    sf.compress(model)
    sf.save(model, tmp_path)
    source = """
        import os, signal, sys, torch, sparseframe as sf

        torch.set_num_threads(3)
        model = sf.load(sys.argv[1], torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()))
        x = torch.randn(256, 512).tanh()
        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(60)
                torch.testing.assert_close(model(x), model[1](model[0].to_dense()(x)))
                os._exit(torch.get_num_threads())
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            model(x)
    """
    assert run_script(source, tmp_path).split() == ["3", "3"]


@linux_only
def test_calls_create_no_threads(threads):
    threads(16)
    model = torch.nn.Sequential(*(pruned_linear(*shape, 0.8) for shape in [(1024, 512), (512, 1024), (2048, 512)]))
    sf.compress(model, layout="csr", fuse=False)
    seen = []
    for _ in range(4):
        x = torch.randn(2, 512)
        for layer in model:
            x = layer(x)
            torch.ones(2**20).sum()
            seen.append({path.name for path in Path("/proc/self/task").iterdir()})
    assert set().union(*seen[3:]) <= seen[2]


@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's OpenMP runtime")
def test_the_interface_that_windows_has():
    source = """
import ctypes.util
from sparseframe import openmp

runtime, calls = openmp.llvm_runtime(ctypes.CDLL(ctypes.util.find_library("omp"))), []
openmp.RUNTIME = runtime._replace(run=lambda *arguments: calls.append(runtime.run(*arguments)))
torch.set_num_threads(2)
call()
print(len(calls))
"""
    assert run_script(LAYER + source) == "1"


@linux_only
def test_torch_keeps_its_thread_count_and_its_one_openmp_runtime():
    source = """
def runtimes():
    names = {line.rpartition("/")[2] for line in open("/proc/self/maps")}
    return {name for name in names if "omp" in name[:7] or "tbb" in name}

before = runtimes()
for count in 1, 2:
    torch.set_num_threads(count)
    call()
    print(torch.get_num_threads())
print(runtimes() == before)
"""
    assert run_script(LAYER + source).split() == ["1", "2", "True"]


@pytest.mark.parametrize("switch", [{"SPARSEFRAME_KERNELS": "torch"}, {"NUMBA_DISABLE_JIT": "1"}])
def test_there_is_a_path_without_numba(switch):
    source = """
call()
assert sf.check_sparsity(sf.create_mask(torch.randn(1024, 1024), "2:4"), "2:4")
model = torch.nn.Sequential(torch.nn.EmbeddingBag(10, 512), dense)
expected = model(bags := torch.tensor([[1, 2], [3, 4]]))
sf.compress(sf.quantize(model).model, weights="int8", activations="int8")
assert (model(bags) - expected).norm() < 0.03 * expected.norm()
print('numba' in sys.modules)
"""
    assert run_script(LAYER + source, **switch) == "False"


def copy_of_the_packages(folder):
    for package in sf, sparseframe_layouts:
        shutil.copytree(package.__path__[0], folder / package.__name__, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def test_compiled_code_is_cached_until_the_toolkit_changes(tmp_path):
    site = copy_of_the_packages(tmp_path / "site")

    def compiles():
        output = run_script(
            LAYER + "call()", path=[site], cwd=site, NUMBA_DEBUG_CACHE="1", NUMBA_CACHE_DIR=str(tmp_path)
        )
        return "data saved" in output

    assert (compiles(), compiles()) == (True, False)
    with Path(site, "sparseframe/kernels/vectors.py").open("a") as file:
        file.write("\n# changed\n")
    assert compiles()


CONSTANT = """
from sparseframe.kernels import subroutine

@subroutine
def constant():
    return {}
"""

FILL = """
from sparseframe.kernels import Floats
from package.shared.constant import constant

def fill(task: int, scratch: Floats, values: Floats):
    values[task] = constant() + {}
"""


def test_an_edit_anywhere_in_a_package_reaches_its_kernels(tmp_path):
    """The two kernels share a file name, a function name and a line, and still must not share a cache entry."""
    for folder in "", "shared", "first", "second":
        (tmp_path / "package" / folder).mkdir()
        (tmp_path / "package" / folder / "__init__.py").touch()
    (tmp_path / "package/first/kernel.py").write_text(FILL.format(1))
    (tmp_path / "package/second/kernel.py").write_text(FILL.format(2))
    source = """
        import torch, package.first.kernel, package.second.kernel
        from sparseframe.kernels import Kernel

        for module in package.first.kernel, package.second.kernel:
            kernel = Kernel(module.fill)
            values = torch.zeros(1)
            kernel.job(1, 1, 0)(values.data_ptr())
            print(int(values), "cached" if kernel._compiled.cache_hits else "compiled")
    """

    def run(constant):
        (tmp_path / "package/shared/constant.py").write_text(CONSTANT.format(constant))
        return run_script(source, path=[tmp_path], NUMBA_CACHE_DIR=str(tmp_path / "cache")).splitlines()

    assert run(10) == ["11 compiled", "12 compiled"]
    assert run(10) == ["11 cached", "12 cached"]
    assert run(200) == ["201 compiled", "202 compiled"]


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    site = copy_of_the_packages(tmp_path / "site")
    for blocked in (
        site / "sparseframe/kernels/__pycache__",
        site / "sparseframe_layouts/nm/__pycache__",
        tmp_path / "home",
    ):
        blocked.touch()  # a file where a folder is needed stops root too
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert run_script(LAYER + "call(); print(sf.__file__)", path=[site], cwd=site, **home).startswith(str(site))
    assert not list(tmp_path.rglob("*.nbc"))


SQUARES = """
from sparseframe.kernels import Floats

def squares(task: int, scratch: Floats, values: Floats):
    values[task] = task * task
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a kernel whose source is in tmp_path, and says whether it had to be compiled."""
    (tmp_path / "squares.py").write_text(SQUARES)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def run():
        kernel, values = Kernel(runpy.run_path(str(tmp_path / "squares.py"))["squares"]), torch.zeros(4)
        kernel.job(4, 1, 0)(values.data_ptr())
        assert values.tolist() == [0, 1, 4, 9]
        return not kernel._compiled.cache_hits

    return run


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed block": lambda content: content[:512] + bytes(4096) + content[512 + 4096 :],
    "one bit": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cache_heals(compiles, tmp_path, damage):
    assert compiles()
    (file,) = tmp_path.rglob("squares_*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert (compiles(), compiles()) == (True, False)


def test_a_filled_cache_that_is_read_only_is_used(compiles, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    assert compiles()
    for name in "write_bytes", "mkdir":  # permissions do not stop root
        monkeypatch.setattr(Path, name, refuse)
    assert not compiles()


def test_kernels_beside_the_package_serve_a_new_cache_folder(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert compiles()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "new"))
    assert not compiles()
    assert len(list((tmp_path / "new").rglob("squares_*.nbc"))) == 1
