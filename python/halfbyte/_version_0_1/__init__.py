"""How version 0.1 read data and tokenizers, to tell whoever resumes one of its runs what differs now.

Its checkpoints have no fingerprints. Nothing here is trained on, and none of it follows today's readers.
"""

from halfbyte._version_0_1.differences import differences

__all__ = ["differences"]
