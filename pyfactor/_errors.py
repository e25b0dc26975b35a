"""The warnings and errors that the library raises."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


class NoKernelError(ValueError, NotImplementedError):
    """The routine does not exist on the device where the array lives."""


class PyfactorWarning(UserWarning):
    """Base of all our warnings. Each names the function, the size of the excess and a remedy."""


class GaugeWarning(PyfactorWarning):
    """The loss depends on something that the input does not determine."""


class DegeneracyWarning(PyfactorWarning):
    """Repeated or zero values make this derivative unreliable."""


class ConvergenceWarning(PyfactorWarning):
    """An iteration stopped before it reached full accuracy."""


@contextmanager
def written_for_jax(what: str) -> Iterator[None]:
    """Explains the errors of a user's function that we trace, even in a call without `jit`."""
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{what} is traced when the matrix is a JAX array, so write it with jax.numpy, and "
            "with jnp.where in place of if"
        ) from error
