"""The model families whose weights can be read and exported.

A family's mapping may lose something in either direction, so each result is mapped back to check.
"""

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Json, Model, differences
from moe_plugin.training.weights.families.deepseek_v3 import DeepseekV3
from moe_plugin.training.weights.families.family import Family
from moe_plugin.training.weights.families.gpt_oss import GptOss
from moe_plugin.training.weights.families.mixtral import Mixtral
from moe_plugin.training.weights.families.qwen3_moe import Qwen3Moe

__all__ = ["FAMILIES", "Family", "family_named", "family_of", "model_of"]

FAMILIES = {family.name: family for family in (Qwen3Moe(), Mixtral(), GptOss(), DeepseekV3())}


def family_named(name: object, where: str) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise SettingError(
            f"{where} has model_type={name!r}, whose weights this trainer cannot map; use a model "
            f"of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def model_of(family: Family, config: Json, where: str) -> Model:
    """`config` is complete, as transformers has read it."""
    model = family.to_model(config)
    for key, value, needed in family.requirements(config, family.to_config(model)):
        if (value or None) != (needed or None):
            raise SettingError(
                f"{where} has {key}={value!r}, which Megatron cannot compute for this model; it "
                f"needs {needed!r}."
            )
    return model


def family_of(model: Model) -> Family:
    """The family that computes exactly what this model does."""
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
