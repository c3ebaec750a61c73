"""Keeps page faults from slowing the `torch` backend on a CPU.

A loop over the experts makes small tensors, whose memory the allocator reuses. Ours hold all the
experts, and tensors of that size get fresh memory at every step, one 4 KiB fault at a time.
"""

import ctypes
import mmap

from torch import Tensor

_LEAST_BYTES = 2**22  # two huge pages, so that one lies wholly within the tensor


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux for 2 MiB pages under a contiguous tensor that is about to be filled."""
    if fresh.is_cpu and fresh.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        into_page = fresh.data_ptr() % mmap.PAGESIZE
        start, size = fresh.data_ptr() - into_page, fresh.nbytes + into_page
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return fresh
