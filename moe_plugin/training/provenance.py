"""Records which weights and tokenizer a run started from, and holds later starts to them.

A run that has a checkpoint reads neither `training.init_from` nor `training.load`. If they named
other weights, it would train one model while its config named another. Weights are recognised by
the SHA-256 sums of their files, so they may be moved.
"""

import contextlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_plugin.errors import SettingError
from moe_plugin.training import ranks
from moe_plugin.training.checkpoint import Header, checksums, folders, kept
from moe_plugin.training.config import load_config
from moe_plugin.training.config.sections import TrainingSection
from moe_plugin.training.data.tokenizer_record import TokenizerRecord
from moe_plugin.training.weights.origin import Origin, another_source, description_files
from moe_plugin.training.weights.saved import find_checkpoint


@dataclass(frozen=True)
class Weights:
    """What a setting named. `sources.json` holds these fields by name."""

    names: list[str]  # The first start's name, and those that later starts were allowed.
    sums: list[str] = field(default_factory=list)  # Empty if the files were never read.
    checkpoint: str | None = None  # Such as iter_0000100, if the name was that of a run.


Sources = dict[str, Weights]  # By the setting's key: init_from or load.


def identify(name: str, folder: Path | None) -> Weights:
    """`folder` is where the name led, if the weights are read. Every rank must call this."""
    if folder is None:
        return Weights([name])
    is_of_a_run = folders.is_whole(folder) and folder != Path(name).expanduser()
    return Weights([name], _sums(folder), folder.name if is_of_a_run else None)


def require_same_sources(training: TrainingSection, latest: Header, run: Path) -> Sources:
    """Return the run's sources, with any new names for them. Every rank must call this."""
    sources = ranks.on_first(lambda: _recorded(latest, run))
    for key, name in (("init_from", training.init_from), ("load", training.load)):
        if not name:
            continue
        began, path = sources.get(key), Path(name).expanduser().resolve()
        known = began is not None and name in began.names
        if key == "load" and path.parent == latest.folder.parent.resolve():
            if not known and path != latest.folder.resolve():
                raise SettingError(
                    f"training.load={name} is a checkpoint of this run, which resumes from "
                    f"{latest.folder.name}; to go back, unset it and write the step into "
                    f"{latest.folder.parent / folders.TRACKER}."
                )
        elif not (began and _are_the_same(began, name, latest.folder)):
            raise another_source(f"training.{key}={name}", run, began.names[0] if began else None)
        if not known:
            sources[key] = replace(began, names=[*began.names, name]) if began else Weights([name])
    return sources


def keep(run: Path, sources: Sources, origin: Origin | None, header: Header | None) -> None:
    """Bring the run's kept files up to date. `header` is of the checkpoint that was loaded."""
    inherited = kept.find(header.folder) if header else None
    described = description_files(origin.files if origin else None) or description_files(inherited)
    files = {path.name: path.read_bytes() for path in described}
    if sources or files:
        defaults = origin.defaults if origin else {}
        if header and header.folder.parent == run / "checkpoints":
            defaults = kept.read(inherited, kept.DEFAULTS)
        files[kept.SOURCES] = json.dumps({k: asdict(v) for k, v in sources.items()}).encode()
        files[kept.DEFAULTS] = json.dumps(defaults).encode()
    kept.update(run, files)


def common_tokenizer(
    data: TokenizerRecord | None, origin: Origin | None, header: Header | None
) -> dict[str, Any]:
    """Refuse data that was prepared for another model. Return what is known of the tokenizer."""
    models = [(origin.name, origin.tokenizer, origin.files)] if origin else []
    if header:
        saved = header.settings.get("tokenizer", {})
        models.append((str(header.folder), saved, kept.find(header.folder)))
    if data is None:
        return next((saved for _, saved, _ in reversed(models) if saved), {})
    for name, saved, files in models:
        if saved:
            fingerprint, source = saved["fingerprint"], saved["source"]
        elif files and (files / "tokenizer.json").exists():
            from moe_plugin.training.data.tokenizer import tokenizer_fingerprint  # A slow import.

            fingerprint, source = tokenizer_fingerprint(str(files)), str(files)
        else:
            continue
        if fingerprint != data.fingerprint:
            raise SettingError(
                f"data.blend was prepared with the tokenizer {data.source}, but {name} has the "
                f"tokenizer {source}, which gives other ids; prepare the data again with that one."
            )
    return data.model_dump(exclude={"documents", "tokens"})


def _recorded(latest: Header, run: Path) -> Sources:
    if saved := kept.read(kept.find(latest.folder), kept.SOURCES):
        return {key: Weights(**fields) for key, fields in saved.items()}
    written = latest.settings.get("written", {})
    names = {key: written.get(f"training.{key}") for key in ("init_from", "load")}
    if "training.load" not in written:  # Earlier releases wrote it only to the run's config.
        for file in ("config.yaml", "config.resolved.yaml"):
            with contextlib.suppress(SettingError):
                names["load"] = load_config(run / file).training.load
    return {key: Weights([name]) for key, name in names.items() if name}


def _are_the_same(began: Weights, name: str, latest: Path) -> bool:
    """A name that is known stays good when its files have been deleted, or are on the Hub."""
    known = name in began.names
    if known and not began.sums:
        return True
    folder = ranks.on_first(lambda: _locate(name, began.checkpoint))
    if folder is None:
        return known
    if known and began.checkpoint and folder.name > began.checkpoint and folders.is_whole(folder):
        return True  # The source is a run that has trained on, and pruned that checkpoint.
    if not (found := _sums(folder)):
        return known
    if began.sums:
        return {*found} <= {*began.sums}
    places = ranks.on_first(lambda: [_locate(each, None) for each in began.names])
    if earlier := next(filter(None, places), None):
        return found == _sums(earlier)
    # The weights were never summed and are gone, which leaves their step and their other files.
    if (step := Path(began.names[0]).name).startswith("iter_") and step != folder.name:
        return False
    beside = kept.find(folder) if folders.is_whole(folder) else folder
    return ranks.on_first(lambda: _same_descriptions(kept.find(latest), beside))


def _locate(name: str, checkpoint: str | None) -> Path | None:
    """The local folder with the weights. Of a run, that is the given checkpoint or its latest."""
    path = Path(name).expanduser()
    with contextlib.suppress(OSError, SettingError):
        if _weight_files(path):
            return path
        if latest := find_checkpoint(path):
            wanted = latest.with_name(checkpoint or latest.name)
            return wanted if wanted.exists() else latest
    return None


def _weight_files(folder: Path) -> list[Path]:
    # Some models hold a second copy of their weights, such as consolidated.safetensors.
    patterns = "model*.safetensors", "*.safetensors", "*.distcp"
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])


def _sums(folder: Path) -> list[str]:
    """Empty if a file cannot be read. The ranks share the work, unless the sums are listed."""

    def read(name: str) -> str:
        try:
            return listed.get(name) or checksums.sha256(folder / name)
        except OSError:
            return ""

    names, listed = ranks.on_first(
        lambda: ([path.name for path in _weight_files(folder)], checksums.listed(folder))
    )
    sums = ranks.share_out(read, names)
    return sorted(sums) if all(sums) else []


def _same_descriptions(kept_files: Path | None, beside: Path | None) -> bool:
    ours, theirs = (
        {path.name: path.read_bytes() for path in description_files(folder)}
        for folder in (kept_files, beside)
    )
    return ours.items() <= theirs.items()
