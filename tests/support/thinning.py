"""Cuts a matrix of cases down to a few in which every value still appears.

It applies to tests marked `thinned` and, with no GPU, to those with a `backend` parameter. There,
each backend meets every value, and its kinds of kernel take turns. The rest become `exhaustive`.
"""

import zlib
from collections import Counter, defaultdict

import pytest


def thin(items, on_gpu):
    matrices = defaultdict(list)
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        is_slow_here = backend and backend.startswith(("triton", "cuda")) and not on_gpu
        if item.get_closest_marker("exhaustive"):
            continue
        if is_slow_here or item.get_closest_marker("thinned"):
            matrices[item.parent, item.originalname, str(backend).split("_")[0]].append(item)
    for (_, name, _), cases in matrices.items():
        if zlib.crc32(name.encode()) % 2:  # so that a lone case is not always the same kind's
            cases.reverse()
        for case in set(cases) - set(covering({case: _values(case) for case in cases})):
            case.add_marker(pytest.mark.exhaustive)


def covering(values_of):
    """Each time, the case with the most values that are new or, after that, least used."""
    used, everything = Counter(), set().union(*values_of.values())
    needed = {value for value in everything if value[0] != ("backend",)}
    while not used or needed - used.keys():
        case = max(values_of, key=lambda c: (_new(values_of[c], used), -_uses(values_of[c], used)))
        used.update(values_of[case])
        yield case


def _new(values, used):
    return sum(value not in used for value in values)


def _uses(values, used):
    return sum(used[value] for value in values)


def _values(case):
    """One for each dimension. Arguments that are parametrised together are one."""
    alone, values = dict(case.callspec.params), set()
    for mark in case.iter_markers("parametrize"):
        names = (mark.args[0],) if isinstance(mark.args[0], str) else tuple(mark.args[0])
        values.add((names, repr([alone.pop(name) for name in names])))
    return values | {((name,), repr(value)) for name, value in alone.items()}
