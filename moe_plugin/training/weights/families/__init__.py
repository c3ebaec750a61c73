"""The model families whose weights can be read and exported."""

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Model, differences
from moe_plugin.training.weights.families.deepseek_v3 import DeepseekV3
from moe_plugin.training.weights.families.family import Family
from moe_plugin.training.weights.families.gpt_oss import GptOss
from moe_plugin.training.weights.families.mixtral import Mixtral
from moe_plugin.training.weights.families.qwen3_moe import Qwen3Moe

__all__ = ["FAMILIES", "Family", "family_of"]

FAMILIES = {family.name: family for family in (Qwen3Moe(), Mixtral(), GptOss(), DeepseekV3())}


def family_of(model: Model) -> Family:
    """The family that computes exactly what this model does, found by mapping it there and back."""
    misfits = {
        name: differences(model, family.to_model(family.defaults | family.to_config(model)))
        for name, family in FAMILIES.items()
    }
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    if not misfits[nearest]:
        return FAMILIES[nearest]
    settings = "".join(
        f"\n  model.{key} is {value}, and {nearest} needs {needed}"
        for key, (value, needed) in misfits[nearest].items()
    )
    raise SettingError(
        f"None of {', '.join(FAMILIES)} can express this model. The nearest is {nearest}:{settings}"
        "\nOnly a model that was trained with such settings can be exported."
    )
