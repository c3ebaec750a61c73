"""Reads a transformers folder's safetensors files, and decodes quantised tensors."""

from pathlib import Path

import safetensors
import torch
from torch import Tensor

from moe_plugin.backends.storage import E4M3, MXFP4, Storage
from moe_plugin.backends.torch.decoding import decoded
from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Json
from moe_plugin.training.weights.config_json import read_json, require_file
from moe_plugin.training.weights.families.values import BlockFp8

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class TensorFiles:
    """A quantised tensor has the name that it would have unquantised, and its scales have none."""

    def __init__(self, folder: Path, quantization: Json | None) -> None:
        self.folder, self._quantization = folder, quantization or {}
        self._paths, self._shapes = _survey(folder)
        self.names = set(self._paths)
        method = self._quantization.get("quant_method")
        for name in self._paths:
            if method == "fp8":
                self.names.discard(f"{name}_scale_inv")
            elif method == "mxfp4" and name.endswith("_proj_blocks"):
                plain = name.removesuffix("_blocks")
                if f"{plain}_scales" in self._paths and plain not in self._paths:
                    self.names -= {name, f"{plain}_scales"}
                    self.names.add(plain)

    def require_experts(self, name: str, count: int) -> None:
        """`read` takes one expert at a time, so it would not notice a wrong number of them."""
        for part in (name, f"{name}_scale_inv", f"{name}_blocks", f"{name}_scales"):
            if part in self._shapes and (shape := self._shapes[part])[:1] != (count,):
                raise self._error(f"{part} as {shape}, but its config.json has {count} experts")

    def read(self, name: str, expert: int | None = None) -> Tensor:
        if name not in self._paths:
            return self._decode_mxfp4(name, expert)
        if f"{name}_scale_inv" in self._paths:
            return self._decode_fp8(name, expert)
        if (tensor := self._stored(name, expert)).dtype not in _FLOATS:
            raise self._error(f"{name} in {tensor.dtype} with no scales")
        return tensor

    def _decode_fp8(self, name: str, expert: int | None) -> Tensor:
        """Each block of the matrix has a factor. The last blocks may be partial."""
        values, scales = self._stored(name, expert), self._stored(f"{name}_scale_inv", expert)
        if values.dtype != torch.float8_e4m3fn or values.dim() != 2:
            raise self._error(f"scales for {name}, which is {_described(values)}, no FP8 matrix")
        block = BlockFp8(**self._quantization).weight_block_size
        grid = tuple(-(-size // each) for size, each in zip(values.shape, block, strict=True))
        if scales.dtype not in (*_FLOATS, torch.float8_e8m0fnu) or scales.shape != grid:
            raise self._error(
                f"{name}_scale_inv as {_described(scales)}, but weight_block_size={block} needs "
                f"floats of shape {grid}"
            )
        if ((scales := scales.float()) < 0).any():
            raise self._error(f"a negative scale in {name}_scale_inv")
        layout = Storage(E4M3, block[0], block[1]).layout(len(values), values.shape[1])
        return decoded(values, scales, layout, torch.float32)

    def _decode_mxfp4(self, name: str, expert: int | None) -> Tensor:
        """Each block is 32 values in 16 bytes, and has a power of two as its factor."""
        blocks, scales = (self._stored(f"{name}_{part}", expert) for part in ("blocks", "scales"))
        are_bytes = blocks.dtype == scales.dtype == torch.uint8
        if not are_bytes or scales.dim() != 2 or blocks.shape != (*scales.shape, 16):
            raise self._error(
                f"{name} as blocks of {_described(blocks)} and scales of {_described(scales)}, but "
                "MXFP4 has one uint8 scale for each block of 16 uint8"
            )
        layout = MXFP4.layout(len(scales), MXFP4.block_columns * scales.shape[1])
        return decoded(blocks.flatten(1), scales, layout, torch.float32).mT

    def _stored(self, name: str, expert: int | None) -> Tensor:
        # The file is opened for each tensor, or all the pages that were read would stay mapped.
        try:
            with safetensors.safe_open(self._paths[name], "pt") as file:
                return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]
        except (OSError, safetensors.SafetensorError) as error:
            raise self._error(f"{name} in a form that cannot be read ({error})") from error

    def _error(self, finding: str) -> SettingError:
        return SettingError(
            f"{self.folder} holds {finding}; fetch the model again or, if it is quantised, start "
            "from a bfloat16 copy."
        )


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _survey(folder: Path) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    """Each stored tensor's file and shape."""
    paths: dict[str, Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in _files(folder):
        require_file(path)
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except safetensors.SafetensorError as error:
            raise SettingError(
                f"{path} is cut short or damaged ({error}); fetch it again."
            ) from error
        for name in names:
            if (first := paths.setdefault(name, path)) != path:
                raise SettingError(
                    f"{name} is in both {first} and {path}; fetch the model into an empty folder."
                )
    return paths, shapes


def _files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():  # transformers prefers it too
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise SettingError(
            f"{folder} has neither {SINGLE} nor {INDEX}; fetch them or, if the weights are in "
            "another format, write them with transformers' save_pretrained."
        )
    places = read_json(folder / INDEX).get("weight_map")
    names = [*places.values()] if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise SettingError(
            f"{folder / INDEX} has no weight_map from tensors to file names; fetch it again."
        )
    return [folder / name for name in sorted({*names})]
