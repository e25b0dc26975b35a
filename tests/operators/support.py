"""Operators from matrices, and the results of NumPy's dense routines to compare with."""

from typing import NamedTuple

import numpy as np

import pyfactor as pf
from tests.support.helpers import (
    adjoint,
    gaussian,
    isometry,
    with_eigenvalues,
    with_singular_values,
)


def operator(a, **keywords):
    """Of any library. Its one parameter is `a`."""
    keywords.setdefault("adjoint", lambda y, a: adjoint(a) @ y)
    return pf.Operator(lambda x, a: a @ x, a, shape=tuple(a.shape), dtype=a.dtype, **keywords)


def formed(product):
    return product.factors[0] @ product.factors[1]


def similar(rng, values, dtype):
    """A matrix that is not normal. A real one gets a conjugate pair for each complex value."""
    n, t = len(values), np.diag(np.asarray(values, complex))
    if np.dtype(dtype).kind == "f":
        upper = np.diag(t.diagonal().imag[:-1].clip(0), 1)
        t = t.real + upper - upper.T
    basis = isometry(rng, n, n, dtype) * np.linspace(1, 3, n) @ isometry(rng, n, n, dtype)
    return (basis @ t @ np.linalg.inv(basis)).astype(dtype)


class Form(NamedTuple):
    """A call that keeps `k` values, and the kept part of the matrix as its result gives it."""

    kind: str
    which: str = "largest_magnitude"
    k: int = 3

    @property
    def f(self):
        return {"svd": pf.svd_split, "eigh": pf.eigh_subspace, "eig": pf.eig_trunc}[self.kind]

    @property
    def keywords(self):
        return {
            "trunc": pf.truncrank(self.k, self.which),
            **({"left": True} if self.kind == "eig" else {}),
        }

    def kept(self, a, **options):
        return self.rebuilt(self.f(a, **self.keywords, **options))

    def rebuilt(self, out):
        if self.kind == "eig":
            return (out.v * out.w[..., None, :]) @ adjoint(out.left)
        return out.left @ out.right if self.kind == "svd" else out.p @ out.b @ adjoint(out.p)

    def cotangents(self, out, w):
        """For the loss `⟨w, rebuilt⟩`."""
        if self.kind == "svd":
            return w @ adjoint(out.right), adjoint(out.left) @ w, None
        if self.kind == "eigh":
            return (w + adjoint(w)) @ out.p @ out.b, adjoint(out.p) @ w @ out.p, None
        values, v, left, _ = out
        inner = np.diag(adjoint(v) @ w @ left)
        return inner, w @ left * values.conj(), adjoint(w) @ v * values, None

    def reference(self, a):
        a = a.astype(np.result_type(a, float))
        if self.kind == "svd":
            u, s, vh = np.linalg.svd(a, full_matrices=False)
            return (u * s)[:, : self.k] @ vh[: self.k]
        w, v = np.linalg.eigh((a + adjoint(a)) / 2) if self.kind == "eigh" else np.linalg.eig(a)
        key = {"largest_magnitude": -abs(w), "largest": -w.real, "smallest": w.real}[self.which]
        kept = np.argsort(key)[: self.k]
        return (v * w)[:, kept] @ np.linalg.inv(v)[kept]

    def values(self, n, head):
        """A spectrum that starts with `head`, at the end that is kept, and goes on below 1."""
        rest = np.linspace(1, 0.1 if self.kind == "svd" else -0.9, n - len(head))
        values = np.concatenate([head, rest])
        return 2 - values if self.which == "smallest" else values

    def matrix(self, rng, n, dtype, head=(3, 2, 1.5)):
        """An SVD gets a wide one."""
        values = self.values(n, head)
        if self.kind == "svd":
            return with_singular_values(rng, (n, n + 5), values, dtype)
        return (with_eigenvalues if self.kind == "eigh" else similar)(rng, values, dtype)


SVD, EIGH, EIG = Form("svd"), Form("eigh"), Form("eig")
LOWEST, HIGHEST = Form("eigh", "smallest"), Form("eigh", "largest")
FORMS = [SVD, EIGH, LOWEST, HIGHEST, EIG, Form("eig", "smallest")]


def named(form):
    return f"{form.kind}-{form.which}" if isinstance(form, Form) else None


def graded_halves(rng, n, values, dtype=float):
    """`a, b`, each with the square roots of the `values`, and the left and right vectors."""
    u, w, v = (isometry(rng, n, len(values), dtype) for _ in range(3))
    root = np.sqrt(values)
    return ((u * root) @ adjoint(w)).astype(dtype), ((w * root) @ adjoint(v)).astype(dtype)


def noise_like(rng, a):
    return gaussian(rng, a.shape, a.dtype) / a.shape[-1] ** 0.5
