"""Runs language models inside SQL and span queries."""

from spanwise._core import Error, __version__
from spanwise.engine import Engine, Generation, Result
from spanwise.sql import connect, load

__all__ = ["Engine", "Error", "Generation", "Result", "__version__", "connect", "load"]
