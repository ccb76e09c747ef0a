"""What the environment says about compiled kernels. Asking imports neither torch nor Numba."""

import os

from sparseframe.errors import ConfigError


def uses_kernels() -> bool:
    """Say whether compiled kernels may run. If not, take the plain torch path, and do not import the toolkit.

    :returns: False under `SPARSEFRAME_KERNELS=torch`, or under Numba's own switch, `NUMBA_DISABLE_JIT=1`.
    :raises ConfigError: If `SPARSEFRAME_KERNELS` is neither "numba" nor "torch".
    """
    choice = os.environ.get("SPARSEFRAME_KERNELS") or "numba"
    if choice not in ("numba", "torch"):
        raise ConfigError(f'SPARSEFRAME_KERNELS must be "numba" or "torch", not "{choice}"')
    switch = os.environ.get("NUMBA_DISABLE_JIT", "").strip()
    return choice == "numba" and not (switch.isdecimal() and int(switch))
