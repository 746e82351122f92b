"""`halfbyte bench`: measurements beside the device's limit, and beside any peer that is installed."""

from halfbyte._bench.model import BenchModel

__all__ = ["BenchModel"]
