"""The types that a config.json's values must have.

The upper bounds are far above any published model. They make a corrupt number an error at once,
before anything is built for each layer or channel.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

Count = Annotated[int, Field(gt=0, le=2**12)]  # of layers, heads, experts or a head's channels
Index = Annotated[int, Field(ge=0, le=2**12)]
Width = Annotated[int, Field(gt=0, le=2**24)]
Length = Annotated[int, Field(gt=0, lt=2**31)]  # in tokens
Share = Annotated[float, Field(ge=0, lt=1)]
TokenIds = int | list[int] | None
Dtype = Literal["float32", "bfloat16", "float16"] | None


class Rope(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rope_type: Literal["default", "yarn"] = "default"
    type: Literal["default", "yarn"] = "default"
    rope_theta: PositiveFloat = 1
    partial_rotary_factor: float = 1
    factor: Annotated[float, Field(ge=1)] | None = None
    original_max_position_embeddings: Length = 1
    attention_factor: float | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True


class BlockFp8(BaseModel):
    quant_method: Literal["fp8"]
    weight_block_size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] = [128, 128]


class Mxfp4(BaseModel):
    quant_method: Literal["mxfp4"]
