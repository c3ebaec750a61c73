import types

import pytest

from moe_plugin.megatron.compat import registry
from moe_plugin.megatron.compat.registry import Scope, apply_patches, wrap
from tests.support.ranks import on_ranks


def test_a_patch_applies_once_in_its_scope_and_only_where_its_bug_is(monkeypatch):
    monkeypatch.setattr(registry, "PATCHES", [])
    monkeypatch.setattr(registry, "APPLIED", set())
    library = types.ModuleType("library")
    library.buggy = library.fixed = library.other = abs

    def double(original, x):
        return 2 * original(x)

    wrap(Scope.ANY_JOB, library, "buggy", when=lambda x: x < 0)(double)
    wrap(Scope.ANY_JOB, library, "fixed", needed=False)(double)
    wrap(Scope.TRAINER, library, "other")(double)
    assert library.buggy is abs
    apply_patches(Scope.ANY_JOB)
    apply_patches(Scope.ANY_JOB)
    assert (library.buggy(-1), library.buggy(1)) == (2, 1)
    assert library.fixed is library.other is abs


def applied_by_importing():
    assert all(patch.reason for patch in registry.PATCHES)
    return [patch.name for patch in registry.APPLIED]


@pytest.mark.smoke
def test_every_patch_has_a_reason_and_none_is_applied_on_import():
    assert on_ranks(1, applied_by_importing, cpu_mode=False) == [[]]
