"""The plugin's options, which say how the experts run and do not depend on the model."""

import dataclasses
import os
import re
from typing import Any

from moe_plugin.backends import BACKEND_CHOICES
from moe_plugin.backends.fp8 import RECIPES
from moe_plugin.errors import SettingError, require_choice
from moe_plugin.layer.grouped_linear import LAYOUTS

_VARIABLE = "MOE_PLUGIN_OPTIONS"
_WORDS = {"true": True, "false": False, "1": True, "0": False, "none": None, "null": None}


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `with_fused_experts`, which describes them."""

    backend: str = "auto"
    layout: str | None = None
    delay_wgrad: bool = False
    fp8: str | None = None
    fused_routing: bool = True
    verify: int = 0

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, BACKEND_CHOICES)
        if self.layout is not None:
            require_choice("layout", self.layout, LAYOUTS)
        require_choice("delay_wgrad", self.delay_wgrad, (True, False))
        require_choice("fp8", self.fp8, (*RECIPES, None))
        require_choice("fused_routing", self.fused_routing, (True, False))
        if type(self.verify) is not int or self.verify < 0:
            raise SettingError(
                f"verify={self.verify!r} is not valid; use the number of micro-batches to check, "
                "or 0 for none."
            )

    @classmethod
    def from_environment(cls) -> "Options":
        """Read MOE_PLUGIN_OPTIONS, which holds pairs such as "backend=triton,delay_wgrad=true"."""
        text = re.sub(r"\s*=\s*", "=", os.environ.get(_VARIABLE, ""))
        values: dict[str, Any] = {}
        for item in text.replace(",", " ").lower().split():
            key, _, value = item.partition("=")
            if key not in cls.__dataclass_fields__ or not value:
                raise SettingError(
                    f"{_VARIABLE} holds {item!r}; write key=value pairs such as "
                    "backend=triton,layout=stacked,delay_wgrad=true."
                )
            is_count = key == "verify" and value.isdecimal()
            values[key] = int(value) if is_count else _WORDS.get(value, value)
        return cls(**values)
