"""The names that the plugin replaces for Megatron's sake, each with its reason and its test."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Scope(enum.Enum):
    ANY_JOB = "bugs that silently give a wrong gradient or checkpoint"
    REDUCTIONS = "a reduction of the gradients that would miss a delayed wgrad"
    CRASHES = "bugs that stop a job with an error, nearly all without Transformer Engine"
    TRAINER = "bugs that only scale an auxiliary loss, to which other jobs are tuned"
    SWITCH = "what lets the plugin reach a model's layers, and check that it did"
    BRIDGE = "what lets Megatron-Bridge's providers and adapters reach the fused experts"
    MS_SWIFT = "features of ms-swift that would silently skip the fused experts"
    CPU = "Megatron's assumption that there is a GPU"


class Patch(NamedTuple):
    scope: Scope
    owner: object  # a class or a module
    name: str
    reason: str
    needed: bool  # whether the installed Megatron can have the bug
    replace: Callable[..., object]  # makes the new value from the present one


PATCHES: list[Patch] = []
APPLIED: set[Patch] = set()


def apply_patches(*scopes: Scope) -> None:
    """Patch the process, for good. No patch is applied twice."""
    for patch in PATCHES:
        if patch.scope in scopes and patch.needed and patch not in APPLIED:
            setattr(patch.owner, patch.name, patch.replace(getattr(patch.owner, patch.name, None)))
            APPLIED.add(patch)


def assign(scope: Scope, owner: object, reason: str, needed: bool = True, **values: object) -> None:
    """Register new values for some of the owner's attributes, which need not exist yet."""
    for name, value in values.items():
        PATCHES.append(Patch(scope, owner, name, reason, needed, lambda _, new=value: new))


def wrap(
    scope: Scope, owner: object, name: str, needed: bool = True, when: Callable | None = None
) -> Callable[[Callable], Callable]:
    """Register a function that is called with the original and then the original's arguments.

    Its docstring is the reason. `when` tests the object on which the method is called for the bug.
    """

    def register(fix: Callable) -> Callable:
        def replace(original: Callable) -> Callable:
            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                if when is None or when(args[0]):
                    return fix(original, *args, **kwargs)
                return original(*args, **kwargs)

            return patched

        PATCHES.append(Patch(scope, owner, name, fix.__doc__ or "", needed, replace))
        return fix

    return register
