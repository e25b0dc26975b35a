"""The user's own Julia function as a differentiable JAX function."""

import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._backends import NUMPY, Array, Backend, backend_of
from .._core.libraries import uncompiled
from .._core.options import Options
from .._rules.common.base import Arrays, Derivative, Point
from .._rules.common.running import linearise, runner_of
from ._call import Call, require_host, specs_of
from ._reverse import JuliaRule, is_inexact
from ._wire import DTYPES, Spec, encode


@dataclass(frozen=True)
class _FunctionRule(JuliaRule):
    """The operations are encoded already: as keys of a cache, 1, 1.0 and True would be equal."""

    forward_operation: bytes
    pullback_operation: bytes
    specs: tuple[Spec, ...]
    rank: int  # Of the first argument. Any further axes in front are a batch.

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, None]:
        given = specs_of(inputs, inputs[0].ndim - self.rank)
        return Call(self.name, self.forward_operation, given, self.specs)(*inputs), None

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        inputs = *point.inputs, *point.outputs, *cotangents
        batch_rank = inputs[0].ndim - self.rank
        gradients = specs_of(tuple(x if is_inexact(x) else None for x in point.inputs), batch_rank)
        request = Call(self.name, self.pullback_operation, specs_of(inputs, batch_rank), gradients)
        return Derivative(request(*inputs))


def _run(rule: _FunctionRule, *inputs: Array) -> Arrays:
    return linearise(rule, inputs).outputs


def _supported(name: str, what: str, dtype: Any) -> np.dtype[Any]:
    if dtype.name not in DTYPES:
        raise TypeError(f"{name}: {what} has dtype {dtype}; Julia takes {', '.join(DTYPES)}")
    return np.dtype(dtype.name)


def _arguments(name: str, arrays: Arrays) -> Arrays:
    """The arrays in one library: JAX or PyTorch if any is theirs, and NumPy otherwise."""
    if not arrays:
        raise TypeError(f"{name}: expected at least one array")
    xp, converted = next((b for b in map(backend_of, arrays) if b.differentiates), NUMPY).xp, []
    for i, x in enumerate(arrays, 1):
        require_host(name, x)
        x = backend_of(x).adopted(name, x) if backend_of(x).differentiates else np.asarray(x)
        x = x.astype(_supported(name, f"argument {i}", x.dtype), copy=False)
        converted.append(xp.asarray(x))
    return tuple(converted)


def _output_specs(name: str, declared: Any, backend: Backend) -> tuple[Spec, ...]:
    specs = []
    for like in declared if isinstance(declared, tuple | list) else [declared]:
        if not (hasattr(like, "shape") and hasattr(like, "dtype")):
            raise TypeError(
                f"{name}: outputs must give an array or a jax.ShapeDtypeStruct, or a tuple of "
                f"those, got {declared!r}"
            )
        shape = tuple(map(operator.index, like.shape))
        if min(shape, default=0) < 0:
            raise ValueError(f"{name}: an output cannot have the shape {shape}")
        dtype = _supported(name, "an output", backend_of(like).adopted(name, like).dtype)
        specs.append(Spec(shape, backend.xp.result_type(dtype)))  # JAX may have no float64.
    if not specs:
        raise ValueError(f"{name}: outputs must declare at least one array")
    return tuple(specs)


def _check_keywords(name: str, keywords: Mapping[str, Any]) -> None:
    for key, value in keywords.items():
        try:
            encode(value)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{name}: keyword {key!r} must be a constant, and arrays go by position: {error}"
            ) from None


def _source(name: Any, file: Any, project: Any) -> tuple[str, str | None, float, str | None]:
    """Where Julia finds the function. The time lets it notice that the file has changed."""
    parts = name.split(".") if isinstance(name, str) else [""]
    if not all(part.replace("!", "_").isidentifier() for part in parts):
        raise ValueError(f"function: expected a name such as 'f' or 'Package.f', got {name!r}")
    if file is None and len(parts) == 1:
        raise ValueError(f"function: say where {name!r} is, with file=... or as 'Package.{name}'")
    if file is not None and not Path(file).is_file():
        raise FileNotFoundError(f"function: there is no file {os.fspath(file)!r}")
    if project is not None and not any(Path(project).glob("*Project.toml")):
        raise FileNotFoundError(f"function: there is no Project.toml in {os.fspath(project)!r}")
    file, project = (path and os.path.abspath(path) for path in (file, project))
    return name, file, os.path.getmtime(file) if file else 0.0, project


def function(
    name: str,
    outputs: Any,
    *,
    file: str | os.PathLike[str] | None = None,
    project: str | os.PathLike[str] | None = None,
) -> Callable[..., Any]:
    """Let JAX differentiate a Julia function `f(arrays...; keywords...)` that brings its pullback.

    Either `f` has a ChainRules `rrule` for those arguments, or it returns `(outputs, pullback)`.

    `name` is looked up in the Julia source `file` or, as `"Package.f"`, in a package. `project` is
    a Julia environment to take packages from. `outputs` declares the results: a
    `jax.ShapeDtypeStruct` or a tuple of them, or a function that returns those, given one for each
    argument and the keywords.

    The result takes arrays by position and constants by keyword, and works under `jit`, `vmap`,
    `scan` and reverse mode. `a[i, j]` is `A[i + 1, j + 1]` in Julia, and shape `()` is a number.
    A `Diagonal` output may be declared as a vector. The pullback is that of `Zygote.pullback` or
    `ChainRulesCore.rrule`, in their convention. No gauge is fixed. For a gradient `f` runs again,
    so it must give the same outputs each time. Julia's `@warn` arrives as a `JuliaWarning`.

    >>> # cube.jl:  cube(A) = A .^ 3, Ȳ -> (3 .* conj.(A) .^ 2 .* Ȳ,)
    >>> cube = pf.julia.function("cube", lambda a: a, file="cube.jl")  # doctest: +SKIP
    >>> float(jax.grad(cube)(2.0))  # doctest: +SKIP
    12.0
    """
    source = _source(name, file, project)

    @uncompiled
    def wrapped(*arrays: Array, **keywords: Any) -> Any:
        inputs = _arguments(name, arrays)
        _check_keywords(name, keywords)
        # The user is promised this type, for NumPy arrays too, wherever it exists.
        described = getattr(sys.modules.get("jax"), "ShapeDtypeStruct", SimpleNamespace)
        types = (described(shape=x.shape, dtype=x.dtype) for x in inputs)
        declared = outputs(*types, **keywords) if callable(outputs) else outputs
        parameters = *source, tuple(keywords.items())
        forward, pullback = (encode((op, parameters)) for op in ("function", "function_pullback"))
        specs = _output_specs(name, declared, backend := backend_of(inputs[0]))
        rule = _FunctionRule(name, Options(gauge_tol=0), forward, pullback, specs, inputs[0].ndim)
        results = backend.returned(runner_of(inputs[0]).compiled(_run, static=1)(rule, *inputs))
        return results if isinstance(declared, tuple | list) else results[0]

    wrapped.__name__ = wrapped.__qualname__ = name
    return wrapped
