"""The quantisers that `from_pretrained` uses to keep a checkpoint's experts packed.

transformers' own fetch kernels from the Hub, and dequantise everything where those cannot run.
Ours keep the model's modules, so the model is the dequantised one but for the experts' storage.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from moe_plugin.backends.storage import E4M3, MXFP4, Storage
from moe_plugin.errors import SettingError
from moe_plugin.transformers import packed
from moe_plugin.transformers.coverage import is_ours
from moe_plugin.transformers.dense_fp8 import DecodeDense, packed_again
from moe_plugin.transformers.packed import PackedParameter, Packing

# The dtype of a packed parameter until it is loaded. No checkpoint has it, so it tells the loader
# to keep the checkpoint's dtype, and tells us afterwards what was never loaded.
_UNLOADED = torch.bool


def quantiser_for(config: Any, model_type: str) -> HfQuantizer | None:
    """For a checkpoint's quantization config, or None if it is left to transformers."""
    if config.dequantize and model_type == "qwen3_vl_moe_text":
        raise SettingError(
            "With dequantize=True, transformers ignores the scales of Qwen3-VL's experts, which "
            "gives a wrong model. Load it without that option, and then call model.dequantize()."
        )
    if config.dequantize:
        return None
    if config.quant_method == "mxfp4":
        return Mxfp4Quantiser(config) if model_type == "gpt_oss" else None
    is_blockwise = config.weight_block_size and config.activation_scheme == "dynamic"
    return Fp8Quantiser(config) if is_blockwise and not config.modules_to_convert else None


class _KeepsExpertsPacked(HfQuantizer):
    quantization_config: Any
    scales_suffix: str

    def storage(self) -> Storage:
        raise NotImplementedError

    def stored_shapes(self, experts: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """One expert's data and scales, as the checkpoint has them."""
        layout = packed.layout_of(experts, name, self.storage())
        return layout.data_shape, layout.scales_shape

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Wherever the experts run, they can be decoded."""

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        return None if dtype == _UNLOADED else super().get_new_dtype(converter, param, dtype)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.modules_to_not_convert = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        for name, experts in model.named_modules():
            if is_ours(experts) and should_convert_module(name, self.modules_to_not_convert):
                self._make_room(experts)

    def _make_room(self, experts: Any) -> None:
        dtype = experts.down_proj.dtype
        shapes = {name: self.stored_shapes(experts, name) for name in packed.weight_names(experts)}
        for name, pair in shapes.items():
            num_experts = len(getattr(experts, name))
            for key, shape in zip((name, name + self.scales_suffix), pair, strict=True):
                empty = torch.empty(num_experts, *shape, dtype=_UNLOADED, device="meta")
                placeholder: Any = nn.Parameter(empty, requires_grad=False)
                placeholder._is_hf_initialized = True  # It cannot be filled with random numbers.
                setattr(experts, key, placeholder)
        experts.packing = Packing(self.storage(), self.scales_suffix, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # DDP would broadcast them, which gloo cannot do in FP8. Every rank has loaded them anyway.
        unsent = model._ddp_params_and_buffers_to_ignore = []
        for path, experts in packed.packed_experts(model).items():
            experts.register_load_state_dict_pre_hook(packed.check_state)
            for name in packed.weight_names(experts):
                for key in (name, name + self.scales_suffix):
                    setattr(experts, key, _protected(getattr(experts, key), f"{path}.{key}"))
                    unsent += _names_with_and_without_peft(path, key)
                _check_codes(getattr(experts, name), self.storage(), f"{path}.{name}")

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # after a save
        for experts in packed.packed_experts(model).values():
            packed.expand(experts, dtype)
        del model._ddp_params_and_buffers_to_ignore  # DDP would not reduce their gradients.
        return model


class Fp8Quantiser(_KeepsExpertsPacked, FineGrainedFP8HfQuantizer):
    """For block FP8, with experts in FP8 or, as DeepSeek-V4's are, in MXFP4."""

    scales_suffix = "_scale_inv"

    def storage(self) -> Storage:
        config = self.quantization_config
        return MXFP4 if config.expert_dtype == "fp4" else Storage(E4M3, *config.weight_block_size)

    def stored_shapes(self, experts: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        width, rows = packed.matrices_shape(experts, "down_proj")[2], self.storage().block_rows
        if experts.has_gate and width > rows and width % rows:
            raise SettingError(
                f"Experts of width {width} cannot stay packed in blocks of {rows} rows, because a "
                "block would hold both gate and up. Use another experts_implementation."
            )
        if experts.is_transposed:
            raise SettingError(
                f"{type(experts).__name__} is transposed, so it cannot stay packed in FP8. Pass "
                "quantization_config=FineGrainedFP8Config(dequantize=True)."
            )
        return super().stored_shapes(experts, name)

    def get_load_operations(self) -> dict[str, Any]:
        """They apply to the weights that have no parameter for their scales: the dense ones."""
        return {"deserialize": DecodeDense, "dequantize": DecodeDense}

    def update_weight_conversions(self, weight_conversions: list, model: Any) -> list:
        """Qwen3-VL stores its experts stacked and transposed, and their scales likewise."""
        for_scales = [
            each.copy(*[name + self.scales_suffix] * 2, operations=each.operations)
            for each in weight_conversions
            for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
            if isinstance(each, WeightConverter) and each.source_patterns == [name]
        ]
        return super().update_weight_conversions([*weight_conversions, *for_scales], model)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._normalize_modules_to_not_convert(model)
        self.listed_as_unconverted = self.quantization_config.modules_to_not_convert
        super()._process_model_before_weight_loading(model, **kwargs)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)
        # Saving reverses these, and the reverse of `DecodeDense` would quantise every weight.
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if not any(isinstance(op, DecodeDense) for op in getattr(conversion, "operations", ()))
        ]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict]:
        """A dense weight that has changed is saved as it is, and the config says so."""
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters will be saved.
            return None, {}
        state, changed = model.state_dict(), []
        for name, module in model.named_modules():
            if hasattr(module, "checkpoint_scales"):
                codes = packed_again(module, self.quantization_config.weight_block_size)
                if codes is None:
                    changed.append(name)
                else:
                    state[f"{name}.weight"] = codes
                    state[f"{name}.weight_scale_inv"] = module.checkpoint_scales
        # What an earlier save listed may be packed again in this one.
        model.config.quantization_config.modules_to_not_convert = (
            sorted({*self.modules_to_not_convert, *changed})
            if changed
            else self.listed_as_unconverted
        )
        return state, {}


class Mxfp4Quantiser(_KeepsExpertsPacked, Mxfp4HfQuantizer):
    """For gpt-oss, in which only the experts are quantised."""

    scales_suffix = "_scales"

    def storage(self) -> Storage:
        return MXFP4

    def stored_shapes(self, experts: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        _, scales = super().stored_shapes(experts, name)
        return (*scales, MXFP4.block_columns // 2), scales

    def update_weight_conversions(self, weight_conversions: list, model: Any) -> list:
        """The codes take the weight's own name, by which peft finds it. Saving undoes that."""
        paths = {
            path.removeprefix(f"{model.base_model_prefix}."): packed.weight_names(experts)
            for path, experts in packed.packed_experts(model).items()
        }
        keys = [f"{path}.{name}" for path, names in paths.items() for name in names]
        return [*weight_conversions, *(WeightRenaming(f"{key}_blocks", key) for key in keys)]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict]:
        return None, {}


def _names_with_and_without_peft(path: str, key: str) -> list[str]:
    """peft wraps the model, and then the experts once for each adapted weight."""
    paths = (path, f"base_model.model.{path}")
    return [f"{each}{'.base_layer' * wrappers}.{key}" for each in paths for wrappers in range(3)]


def _check_codes(data: Tensor, storage: Storage, key: str) -> None:
    """The decoders would read any other byte as E4M3 too."""
    if storage.codes == E4M3 and data.dtype != torch.float8_e4m3fn:
        raise SettingError(
            f"{key} is {data.dtype}, but only torch.float8_e4m3fn can stay packed in FP8. Pass "
            "quantization_config=FineGrainedFP8Config(dequantize=True)."
        )


def _protected(parameter: nn.Parameter, key: str) -> Tensor:
    if parameter.dtype == _UNLOADED:
        raise SettingError(
            f"{key} was not loaded: either the checkpoint lacks it, or device_map leaves it on "
            "disk. Give the experts room in memory, or set dequantize=True in quantization_config."
        )
    if type(parameter) is not nn.Parameter:  # One that is spread over ranks keeps its class.
        return parameter.requires_grad_(False)
    return PackedParameter(parameter)
