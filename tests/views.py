"""Products of a result's fields, whose chain rule needs no automatic differentiation."""

from dataclasses import dataclass
from functools import reduce
from operator import matmul

import numpy as np

from tests.helpers import adjoint

INFO = ("error", "values")


def field(out, name):
    """Of a result, of a bare array, or of the oracle's dict."""
    if isinstance(out, dict):
        return out[name]
    return getattr(out.info if name in INFO else out, name) if isinstance(out, tuple) else out


def mirrored(out, bars):
    """The cotangents that `pf.pullback` takes, from a dict by name."""
    if not isinstance(out, tuple):
        return next(iter(bars.values()))
    info = {name: bars[name] for name in INFO if name in bars} or None
    return tuple(info if name == "info" else bars.get(name) for name in out._fields)


@dataclass(frozen=True)
class View:
    """`View("u m s u'")` is `u · diag(mask) · diag(s) · uᴴ`. `batch` counts the batch axes."""

    text: str
    mask: tuple | None = None
    batch: int = 0

    @property
    def names(self):
        return [word.rstrip("'") for word in self.text.split()]

    def _factors(self, out):
        factors = []
        for word, name in zip(self.text.split(), self.names, strict=True):
            x = np.diag(self.mask).astype(np.int8) if name == "m" else field(out, name)
            if name != "m" and x.ndim < self.batch + 2:
                x = x[..., None] if x.ndim == self.batch else x
                x = x[..., None] * np.eye(x.shape[-1], dtype=np.int8)[(None,) * self.batch]
            factors.append(adjoint(x) if word != name else x)
        return factors

    def __call__(self, out):
        return reduce(matmul, self._factors(out))

    def tangent(self, out, dout):
        fixed, moved = self._factors(out), self._factors(dout)
        moving = [i for i, name in enumerate(self.names) if name != "m"]
        return sum(reduce(matmul, [*fixed[:i], moved[i], *fixed[i + 1 :]]) for i in moving)

    def cotangents(self, out, weight):
        """Those of the loss `⟨weight, view⟩`."""
        factors, bars = [adjoint(x) for x in self._factors(out)], {}
        for i, (word, name) in enumerate(zip(self.text.split(), self.names, strict=True)):
            if name == "m":
                continue
            bar = reduce(matmul, [*factors[:i][::-1], weight, *factors[i + 1 :][::-1]])
            bar, like = adjoint(bar) if word != name else bar, field(out, name)
            if like.ndim < bar.ndim:
                bar = bar.diagonal(0, -2, -1).reshape(like.shape)
            bars[name] = bars.get(name, 0) + bar
        return mirrored(out, bars)
