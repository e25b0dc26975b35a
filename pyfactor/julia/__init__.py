"""Julia code in JAX programs. Importing this does not start Julia; the first use does."""

from ._function import function
from ._session import start
from ._transport import JuliaError, JuliaWarning

__all__ = ["JuliaError", "JuliaWarning", "function", "start"]
