"""Runs a rule or one of its derivatives, and raises the warnings that are due."""

from .._autodiff import attached
from .._backends import Backend
from .._rules.base import Arrays, Point, Rule


def linearise(backend: Backend, rule: Rule, inputs: Arrays) -> Point:
    """Run a rule. On JAX arrays the outputs are differentiable."""
    if backend.traced and not rule.options.backend:
        outputs, aux = attached(rule, *inputs)
    else:
        outputs, aux = rule.forward(backend, *inputs)
        backend.warn(rule.forward_findings(aux))
    return Point(inputs, outputs, aux)


def push(backend: Backend, rule: Rule, point: Point, tangents: Arrays) -> Arrays:
    arrays, checks = rule.pushforward(backend, point, tangents)
    backend.warn(checks.findings if checks else [])
    return arrays


def pull(backend: Backend, rule: Rule, point: Point, cotangents: Arrays) -> Arrays:
    if all(bar is None for bar in cotangents):
        return (None,) * len(point.inputs)
    arrays, checks = rule.pullback(backend, point, cotangents)
    backend.warn(checks.findings if checks else [])
    return arrays
