"""Which megatron-core is installed."""

import functools

from megatron.core import __version__
from packaging.version import Version


@functools.cache  # Some steps ask, and parsing is slow.
def megatron_at_least(version: str) -> bool:
    """Pre-releases and local builds count as the release that they lead to."""
    return Version(__version__).release >= Version(version).release
