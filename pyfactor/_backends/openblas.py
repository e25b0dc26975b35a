"""Loads SciPy's OpenBLAS, which is JAX's LAPACK too, with a short idle spin.

After each call its threads spin for about 0.1 s by default, on the cores that XLA's next matrix
products need. OpenBLAS reads the setting once, so this does nothing if it is loaded already.
"""

import importlib
import os

_SETTING = "OPENBLAS_THREAD_TIMEOUT"

if _SETTING not in os.environ:
    os.environ[_SETTING] = "20"  # 2²⁰ cycles still bridge the gaps inside one factorization.
    try:
        importlib.import_module("scipy.linalg")
    finally:
        del os.environ[_SETTING]
