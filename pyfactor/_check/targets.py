"""The backends that can be checked: how each is found, and how a case runs on it."""

import glob
import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from .._backends import CPU, Array, Device, backend_of
from .._calls.derivatives import pullback, pushforward
from ..julia._factorizations import FUNCTIONS
from ..julia._session import executable
from .cases import Case, Factors

_EXTRAS = {"cupy": "CuPy", "torch": "PyTorch"}


class Absent(Exception):
    """The backend is not on this machine. Any other exception means that it is broken."""


class Outcome(NamedTuple):
    factors: Factors
    gradient: Array
    tangents: Factors | None


def _factors(result: Any) -> Factors:
    return tuple(result[:-1] if "info" in result._fields else result)


def _factors_of(case: Case, a: Array) -> Factors:
    return _factors(case.f(a, *case.args, **case.options))


@dataclass(frozen=True)
class Target:
    """Runs `pullback` and `pushforward`."""

    description: str
    device: Device = CPU
    put: Callable[[Array], Array] = np.asarray
    get: Callable[[Array], Array] = np.asarray
    options: dict[str, Any] = field(default_factory=dict)

    def adapted(self, case: Case) -> Case | None:
        """The case as this backend can run it, if it can."""
        return case

    def _reverse(self, case: Case, a: Array, weights: Factors) -> Outcome:
        out, back = pullback(case.f, a, *case.args, **case.options, **self.options)
        bars = case.cotangents(_factors(out), weights)
        gradient = back((*bars, None)[: len(out)])
        return Outcome(_factors(out), gradient, None)

    def run(self, case: Case, a: Array, da: Array, weights: Factors) -> Outcome:
        moved = pushforward(case.f, a, da, *case.args, **case.options)[1]
        return self._reverse(case, a, weights)._replace(tangents=_factors(moved))


class JuliaTarget(Target):
    def adapted(self, case: Case) -> Case | None:
        known = case.f.__name__ in FUNCTIONS
        return type(case)(case.f, case.shape, case.dtype, case.args) if known else None

    def run(self, case: Case, a: Array, da: Array, weights: Factors) -> Outcome:
        return self._reverse(case, a, weights)


def _jax() -> Any:
    """JAX, in double precision. This process serves only the check."""
    if sys.modules.get("jax") is None:
        raise Absent("JAX is not installed")
    sys.modules["jax"].config.update("jax_enable_x64", True)
    return sys.modules["jax"]


class JaxTarget(Target):
    """Runs JAX's own transformations, in one compiled program for each case."""

    def run(self, case: Case, a: Array, da: Array, weights: Factors) -> Outcome:
        jax, f = _jax(), partial(_factors_of, case)

        def program(a: Array, da: Array, weights: Factors) -> Outcome:
            factors, forward = jax.linearize(f, a)
            with jax.default_matmul_precision("highest"):
                bars = tuple(bar.conj() for bar in case.cotangents(factors, weights))
            (gradient,) = jax.linear_transpose(forward, a)(bars)
            return Outcome(factors, gradient.conj(), forward(da))

        outcome = jax.block_until_ready(jax.jit(program)(a, da, weights))
        jax.effects_barrier()
        return outcome


class TorchTarget(Target):
    """Runs autograd: `backward`, and forward mode."""

    def run(self, case: Case, a: Array, da: Array, weights: Factors) -> Outcome:
        torch, f = sys.modules["torch"], partial(_factors_of, case)
        factors = f(a.requires_grad_())
        # The loss is ours too, so it is written for adopted arrays.
        backend = backend_of(a)
        with torch.no_grad(), backend.arithmetic(a):
            bars = backend.returned(case.cotangents(*backend.adopted("check", (factors, weights))))
        torch.autograd.backward(factors, bars)
        return Outcome(factors, a.grad, torch.func.jvp(f, (a.detach(),), (da,))[1])


def _has_card() -> bool:
    """Whether an NVIDIA GPU is there and not hidden, whatever the libraries make of it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(
        glob.glob("/dev/nvidia[0-9]*") or glob.glob("/usr/lib/wsl/lib/libcuda*")
    )


def _has_cuda_plugin() -> bool:
    return any(
        "cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")
    )


def _jax_target(device: Any, description: str, kind: Device) -> Target:
    return JaxTarget(description, kind, lambda x: _jax().device_put(x, device))


def _jax_cpu() -> Target:
    jax = _jax()
    return _jax_target(jax.devices("cpu")[0], f"JAX {jax.__version__}", CPU)


def _jax_gpu() -> Target:
    jax = _jax()
    from .._jax.routes import device_for

    try:
        device = jax.devices("cuda")[0]
    except Exception:
        platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
        if not _has_card():
            raise Absent("no NVIDIA GPU is visible") from None
        if "cuda" not in platforms and "gpu" not in platforms:
            raise Absent(f"JAX_PLATFORMS is {platforms!r}") from None
        if not _has_cuda_plugin():
            raise Absent(
                "JAX has no CUDA plugin; pip install 'jax[cuda13]' or 'jax[cuda12]'"
            ) from None
        raise
    runtime = " ".join(device.client.platform_version.split())
    description = f"JAX {jax.__version__}, {device.device_kind}, {runtime}"
    return _jax_target(device, description, device_for("cuda"))


def _numpy() -> Target:
    return Target(f"NumPy {np.__version__}, SciPy {scipy.__version__}")


def _extra(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise Absent(f"{_EXTRAS[name]} is not installed")
    return importlib.import_module(name)


def _torch_target(place: str, *about: str) -> Target:
    torch = _extra("torch")
    description = ", ".join([f"PyTorch {torch.__version__}", *about])
    put = partial(torch.tensor, device=place)
    return TorchTarget(description, backend_of(put(0)).device, put, lambda x: x.numpy(force=True))


def _torch_gpu() -> Target:
    if not _has_card():
        raise Absent("no NVIDIA GPU is visible")
    torch = _extra("torch")
    if torch.version.cuda is None:
        raise Absent("this PyTorch is built without CUDA")
    return _torch_target("cuda", torch.cuda.get_device_name(), f"cuda {torch.version.cuda}")


def _cupy() -> Target:
    cupy = _extra("cupy")
    try:
        device, runtime = backend_of(cupy.empty(1)).device, cupy.cuda.runtime
    except Exception:
        if not _has_card():
            raise Absent("no NVIDIA GPU is visible") from None
        raise
    card = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    description = f"CuPy {cupy.__version__}, {card}, cuda {runtime.runtimeGetVersion()}"
    return Target(description, device, cupy.asarray, cupy.asnumpy)


def _julia() -> Target:
    julia, named = executable(), os.environ.get("PYFACTOR_JULIA_EXE")
    if julia is None and named:
        raise FileNotFoundError(f"PYFACTOR_JULIA_EXE={named!r} is no executable")
    if julia is None:
        raise Absent("no julia is on the PATH or named in PYFACTOR_JULIA_EXE")
    version = subprocess.run([julia, "--version"], stdout=subprocess.PIPE, text=True, check=True)
    description = version.stdout.strip().replace("julia version", "Julia")
    return JuliaTarget(f"{description}, reverse mode only", options={"backend": "julia"})


class Finder(NamedTuple):
    """`find` runs in a process that has these variables in its environment."""

    find: Callable[[], Target]
    environment: dict[str, str]


_NO_GPU_FOR_JAX = {"JAX_PLATFORMS": "cpu"}
FINDERS = {
    "jax-cpu": Finder(_jax_cpu, _NO_GPU_FOR_JAX),
    "jax-gpu": Finder(_jax_gpu, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    "numpy": Finder(_numpy, _NO_GPU_FOR_JAX),
    "cupy": Finder(_cupy, _NO_GPU_FOR_JAX),
    "torch-cpu": Finder(partial(_torch_target, "cpu"), _NO_GPU_FOR_JAX),
    "torch-gpu": Finder(_torch_gpu, _NO_GPU_FOR_JAX),
    # juliacall might download a Julia or its packages; the worker never does.
    "julia": Finder(_julia, {**_NO_GPU_FOR_JAX, "PYFACTOR_JULIA_TRANSPORT": "worker"}),
}
