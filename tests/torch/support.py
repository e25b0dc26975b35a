"""Losses of tensors, and the ways in which PyTorch takes a second derivative."""

import importlib
from functools import reduce

import numpy as np

from tests.support.views import SELECTORS, field


def _torch():
    return importlib.import_module("torch")


def viewed(view, out):
    """`view(out)`, for a result of tensors with no batch axes."""
    torch, words = _torch(), view.text.split()

    def matrix(word):
        x = field(out, word.rstrip("'"))
        x = x if x.ndim == 2 else torch.diag(x.reshape(-1))
        return (x.mH if word.endswith("'") else x).to(torch.complex128)

    factors = [None, *(None if word in SELECTORS else matrix(word) for word in words), None]
    device = next(x.device for x in factors if x is not None)
    for i, word in enumerate(words):
        if word in SELECTORS:
            selector = view._selector(word, factors[i], factors[i + 2]).astype(np.complex128)
            factors[i + 1] = torch.from_numpy(selector).to(device)
    return reduce(torch.matmul, factors[1:-1])


def along(f, a, da, weight):
    """The loss `⟨weight, f(a + t·da)⟩`, as a function of the real number `t`."""
    return lambda t: (weight.conj() * f(a + t * da)).real.sum().to(t.dtype)


def by_backward(f):
    def derivative(t):
        t = t if t.requires_grad else t.clone().requires_grad_()
        return _torch().autograd.grad(f(t), t, create_graph=True)[0]

    return derivative


def by_dual_numbers(f):
    def derivative(t):
        forward_ad = _torch().autograd.forward_ad
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(t, t * 0 + 1))).tangent

    return derivative


def by_grad(f):
    return _torch().func.grad(f)


def by_jvp(f):
    return lambda t: _torch().func.jvp(f, (t,), (t * 0 + 1,))[1]


MODES = {
    "double backward": lambda f: lambda t: by_backward(by_backward(f))(t).detach(),
    "hessian": lambda f: _torch().func.hessian(f),
    "jacrev twice": lambda f: _torch().func.jacrev(_torch().func.jacrev(f)),
    "grad of jvp": lambda f: by_grad(by_jvp(f)),
    "jvp twice": lambda f: by_jvp(by_jvp(f)),
}
