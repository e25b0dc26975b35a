"""What a transport to Julia is, and where the Julia package lies."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path

from .._backends import Array
from .._core.errors import PyfactorWarning

# Loads the package from its folder, which arrives as data, and calls a function of its bridge.
LOADER = """
function bridge(folder, name, arguments...)
    pushfirst!(LOAD_PATH, folder)
    package = try
        Base.require(Main, :PyFactor)
    finally
        popfirst!(LOAD_PATH)
    end
    return Base.invokelatest(() -> getproperty(package.Bridge, Symbol(name))(arguments...))
end
"""


class JuliaError(RuntimeError):
    """Julia is missing, its worker died, or Julia code threw; then this holds Julia's message.

    From a JAX computation it arrives as JAX's runtime error, with the same text.

    >>> issubclass(pf.julia.JuliaError, RuntimeError)
    True
    """


class JuliaWarning(PyfactorWarning):
    """Julia code logged this with `@warn` or `@error`. It points to that line of the Julia source.

    >>> issubclass(pf.julia.JuliaWarning, pf.PyfactorWarning)
    True
    """


class Transport(ABC):
    """A way to run the Julia package's entry point on a block of memory, the arena."""

    name: str
    closed = False  # Set as Python exits, or JAX would wait for a program that Ctrl-C abandoned.

    @abstractmethod
    def arena(self, size: int) -> AbstractContextManager[Array]:
        """At least `size` bytes that Julia can reach, which are this thread's during the block."""

    @abstractmethod
    def handle(self, arena: Array) -> None:
        """Have Julia carry out the request in `arena`, and wait for it."""

    def check_open(self) -> None:
        """Ends a thread quietly: one that prints a traceback while Python exits can abort it."""
        if self.closed:
            raise SystemExit("Python is exiting, and has stopped Julia")

    def disown(self) -> None:  # noqa: B027
        """In the child of a fork, let go of what belongs to the parent."""


def package_folder() -> str:
    """The Julia package: beside the Python one in a checkout, and inside it in a wheel."""
    here = Path(__file__).resolve().parent
    installed = here / "PyFactor"
    return str(installed if installed.is_dir() else here.parents[1] / "julia")
