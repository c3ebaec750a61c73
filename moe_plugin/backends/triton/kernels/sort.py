"""The stable sort of the slots by expert, as `gpu/sorting.py` describes it.

The host never sees the routing, so these kernels assert that it is valid. They also drop what is
not, so that staying within the buffers does not depend on how soon an assertion stops the GPU.
A barrier stands wherever a program's threads pass something to each other through memory.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens", "chunk"])
def count_slots_kernel(
    routing_map: tl.tensor,
    indices: tl.tensor,
    by_token: tl.tensor,
    slots: tl.tensor,
    runs: tl.tensor,
    tokens: tl.int32,
    chunk: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Number each slot among the chunk's slots of its expert, and count those."""
    ROUND: tl.constexpr = 128
    first_token = tl.program_id(0) * chunk
    end_token = tl.minimum(first_token + chunk, tokens)
    sizes, within = runs + tl.program_id(0) * (E + 1), tl.arange(0, ROUND)
    for first in range(0, E + 1, ROUND):
        tl.store(sizes + first + within, 0, first + within <= E)
    if routing_map is not None:
        list_experts(routing_map, indices, by_token, first_token, end_token, E, K)
    tl.debug_barrier()

    for first in range(first_token * K, end_token * K, ROUND):
        slot = first + within
        exists = slot < end_token * K
        index = tl.load(indices + slot, exists, other=-1)
        key = tl.where((index >= 0) & (index < E), index, E).to(tl.int32)
        # A slot's column has the place of each slot with its key, and ROUND or more for the others.
        # Triton sums a column within a thread, but a row across threads.
        places = tl.where(exists, key * ROUND + within, -1)[:, None] - key[None, :] * ROUND
        places = places.to(tl.uint32)
        before = tl.sum((places < within[None, :].to(tl.uint32)).to(tl.int32), 0)
        is_last = before + 1 == tl.sum((places < ROUND).to(tl.int32), 0)
        number = tl.load(sizes + key) + before
        tl.store(slots + slot, number, exists)
        tl.debug_barrier()
        tl.store(sizes + key, number + 1, exists & is_last)
        tl.debug_barrier()


@triton.jit
def list_experts(
    routing_map: tl.tensor,
    indices: tl.tensor,
    by_token: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Write these tokens' indices from their rows of the map."""
    WIDTH: tl.constexpr = triton.next_power_of_2(max(E, K, 32))
    HEIGHT: tl.constexpr = max(2048 // WIDTH, 1)
    column, most = tl.arange(0, WIDTH)[None, :], tl.zeros((HEIGHT,), tl.int32)
    for first in range(first_token, end_token, HEIGHT):
        token = (first + tl.arange(0, HEIGHT))[:, None]
        exists, place = (token < end_token) & (column < E), token.to(tl.int64) * E + column
        is_marked = tl.load(routing_map + place, exists, other=0) != 0
        has_weight = is_marked
        if by_token is not None:
            probs = tl.load(by_token + place, exists, other=0.0)
            if probs.dtype != tl.float64:
                probs = probs.to(tl.float32)
            has_weight &= probs != 0
        marks, weighty = is_marked.to(tl.int32), has_weight.to(tl.int32)
        total, so_far = tl.sum(weighty, 1), tl.cumsum(weighty, 1)
        slot = tl.where(has_weight, so_far, total[:, None] + tl.cumsum(marks, 1) - so_far) - 1
        tl.store(indices + token * K + slot, column, is_marked & (slot < K))
        is_unused = (token < end_token) & (column >= tl.sum(marks, 1)[:, None]) & (column < K)
        tl.store(indices + token * K + column, -1, is_unused)
        most = tl.maximum(most, total)
    assert tl.max(most) <= K, "routing_map must give a token at most top_k experts"


@triton.jit(do_not_specialize=["tokens", "chunk", "most_rows"])
def place_slots_kernel(
    routing_map: tl.tensor,
    indices: tl.tensor,
    by_token: tl.tensor,
    by_row: tl.tensor,
    slots: tl.tensor,
    source: tl.tensor,
    counts: tl.tensor,
    runs: tl.tensor,
    tokens: tl.int32,
    chunk: tl.int32,
    most_rows: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Turn each slot's number into its row."""
    ROUND: tl.constexpr = 1024
    starts = runs + (tl.num_programs(0) + tl.program_id(0)) * (E + 1)
    find_starts(runs, starts, counts, E)
    tl.debug_barrier()

    end_slot = tl.minimum((tl.program_id(0) + 1) * chunk, tokens) * K
    strays, live_rows = tl.zeros((ROUND,), tl.int32), tl.zeros((ROUND,), tl.int32)
    for first in range(tl.program_id(0) * chunk * K, end_slot, ROUND):
        slot = first + tl.arange(0, ROUND)
        exists, token = slot < end_slot, slot // K
        index = tl.load(indices + slot, exists, other=-1)
        has_expert = (index >= 0) & (index < E)
        row = tl.load(starts + tl.where(has_expert, index, E)) + tl.load(slots + slot, exists)
        is_live, has_row = has_expert & (row < most_rows), exists & (row <= most_rows)
        tl.debug_barrier()
        tl.store(slots + slot, tl.where(is_live, row, -1), exists)
        tl.store(source + row, token, has_row)
        if by_row is not None:
            place = slot if routing_map is None else token.to(tl.int64) * E + index
            tl.store(by_row + row, tl.load(by_token + place, is_live, other=0.0), has_row)
        strays += ((index < -1) | (index >= E)).to(tl.int32)
        live_rows = tl.maximum(live_rows, tl.where(has_expert, row + 1, 0))
    assert tl.max(strays) == 0, "indices must be -1 or one of this layer's experts"
    assert tl.max(live_rows) <= most_rows, "most_rows must cover the live slots"


@triton.jit
def find_starts(runs: tl.tensor, starts: tl.tensor, counts: tl.tensor, E: tl.constexpr) -> None:
    """A key's run follows all rows of the lower keys, and its own rows from the earlier chunks."""
    CHUNKS: tl.constexpr = 16
    KEYS: tl.constexpr = 256
    rows_so_far = 0
    for first_key in range(0, E + 1, KEYS):
        key = first_key + tl.arange(0, KEYS)
        everywhere = tl.zeros((CHUNKS, KEYS), tl.int32)
        earlier = everywhere
        for first in range(0, tl.num_programs(0), CHUNKS):
            other = (first + tl.arange(0, CHUNKS))[:, None]
            exists = (other < tl.num_programs(0)) & (key <= E)[None, :]
            sizes = tl.load(runs + other * (E + 1) + key[None, :], exists, other=0)
            everywhere += sizes
            earlier += tl.where(other < tl.program_id(0), sizes, 0)
        count = tl.sum(everywhere, 0)
        lower = rows_so_far + tl.cumsum(count, 0) - count
        tl.store(starts + key, lower + tl.sum(earlier, 0), key <= E)
        tl.store(counts + key, count, (key < E) & (tl.program_id(0) == 0))
        rows_so_far += tl.sum(count)


@triton.jit(do_not_specialize=["tokens", "chunk"])
def unsort_kernel(
    indices: tl.tensor,
    by_token: tl.tensor,
    by_row: tl.tensor,
    slots: tl.tensor,
    tokens: tl.int32,
    chunk: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`indices` is None unless the result has a column for each expert."""
    ROUND: tl.constexpr = 2048
    first_token, within = tl.program_id(0) * chunk, tl.arange(0, ROUND)
    end_token = tl.minimum(first_token + chunk, tokens)
    if indices is not None:
        end = end_token.to(tl.int64) * E
        for place in range(first_token.to(tl.int64) * E, end, ROUND):
            tl.store(by_token + place + within, 0.0, place + within < end)
        tl.debug_barrier()
    for first in range(first_token * K, end_token * K, ROUND):
        slot = first + within
        row = tl.load(slots + slot, slot < end_token * K, other=-1)
        values = tl.load(by_row + row, row >= 0, other=0.0)
        if indices is None:
            tl.store(by_token + slot, values, slot < end_token * K)
        else:
            index = tl.load(indices + slot, row >= 0)
            tl.store(by_token + (slot // K).to(tl.int64) * E + index, values, row >= 0)
