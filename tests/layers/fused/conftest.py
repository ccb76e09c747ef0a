import gc

import pytest

from sparseframe.kernels.compiler import compile_kernel
from sparseframe.layers.fused import execution
from sparseframe.layers.fused.kernels import runner


@pytest.fixture
def runs(monkeypatch):
    """The count of attentions in each call of the fused kernels."""
    found = []
    execute = execution.execute

    def counting(program, *arguments):
        found.append(program.attentions)
        execute(program, *arguments)

    def compiling(body):
        """Numba's dead exceptions hold the callers' frames. A block's output in one would be computed once more."""
        kernel = compile_kernel(body)
        gc.collect()
        return kernel

    runner.runner()
    monkeypatch.setattr(runner, "compile_kernel", compiling)
    monkeypatch.setattr(execution, "execute", counting)
    return found
