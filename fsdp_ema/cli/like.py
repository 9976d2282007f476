"""`--like DIR`: the config, file names and keys of a model folder, for the output."""

import re
from collections.abc import Mapping

from .._base.locations import Location
from .._base.messages import listing
from .._export import safetensors_header
from .._export.huggingface.conversion import Conversion, renaming
from .._export.huggingface.folder import ModelFolder
from .._export.source import Spec
from .._storage import filesystem
from .._weights import checkpoint_weights, opening, weight_files
from .._weights.checkpoint_keys import TOP
from ..errors import EMAError
from .config_sandbox import describe_by_config

_CONFIGS = re.compile(r"(adapter_|generation_)?config\.json|\w+\.py")
_LIBRARY_KEYS = ("architectures", "model_type", "_class_name")  # of transformers and diffusers


def _as_in_an_adapter_file(key: str) -> str:
    """peft leaves the adapter's name out of the keys that it writes."""
    key = re.sub(r"\.modules_to_save\.[^.]+", "", key)
    key = re.sub(r"(\.lora_magnitude_vector)\.[^.]+\.weight$", r"\1", key)
    key = re.sub(r"(\.(lora|ia3)_(?!magnitude)\w+)\.[^.]+", r"\1", key)
    return key.removeprefix("base_model.model.")


def folder_like(
    path: Location, given: Mapping[str, Spec], partial: bool, are_its_own: bool = False
) -> ModelFolder:
    """With `partial`, `given` may lack keys of that folder. With `are_its_own`, they are its."""
    present = filesystem.children(path)
    files = weight_files.find_in_folder(path, present)
    if files is None:
        raise EMAError(f"--like {path} has no weight files. Give a folder of save_pretrained().")
    values = checkpoint_weights.model(opening.open_model_folder(path, files), TOP)
    wanted = {key: lazy.spec for key, lazy in values.items()}
    texts = {
        n: filesystem.read(path / n).decode() for n in sorted(present) if _CONFIGS.fullmatch(n)
    }
    config = weight_files.json_object(path / "config.json") if "config.json" in texts else {}
    folder = ModelFolder(files.stem, files.stem in ("model", "diffusion_pytorch_model"), texts)
    folder.config_has_dtype = not {"dtype", "torch_dtype"}.isdisjoint(config)
    if folder.index_name in present:
        folder.index = weight_files.json_object(path / folder.index_name).get("metadata", {})
    if files.names[0].endswith(".safetensors"):
        folder.metadata = safetensors_header.read_header(path / files.names[0]).metadata
    is_adapter = not folder.can_shard
    if config and config.keys().isdisjoint(_LIBRARY_KEYS) and folder.index_name not in present:
        folder.can_shard = False  # a model with the hub's mixin cannot open shards
    if are_its_own and given.keys() == wanted.keys():
        return folder
    if is_adapter:
        folder.conversion = _adapter(wanted, given)
    else:
        folder.conversion = _full_model(config, wanted, given, path)
    made = Conversion(folder.conversion, given).specs
    unfit = []
    for key, spec in wanted.items():
        fits = made[key].shape == spec.shape if key in made else partial
        if not fits:
            unfit.append(key)
    if unfit or not made:
        raise EMAError(
            f"--like {path} has {listing(unfit or wanted)}, which the weights lack or have in "
            f"another shape; they have {listing(given)}. Give a folder of the same model."
        )
    return folder


def _adapter(wanted: Mapping[str, Spec], given: Mapping[str, Spec]) -> dict[str, object]:
    """How the keys of a peft folder are made from those `given`, where only one of them fits."""
    candidates: dict[str, list[str]] = {}
    for key in given:
        candidates.setdefault(_as_in_an_adapter_file(key), []).append(key)
    pairs = {}
    for key in wanted:
        fitting = candidates.get(key.removeprefix("base_model.model."), [])
        if key in given:
            pairs[key] = key
        elif len(fitting) == 1:
            pairs[key] = fitting[0]
    return renaming(pairs)


def _full_model(
    config: dict[str, object], wanted: Mapping[str, Spec], given: Mapping[str, Spec], path: Location
) -> dict[str, object] | None:
    """How the keys of a folder are made from those `given`, none of which may get lost."""
    described = describe_by_config(config, given)
    notes = described and described.conversion
    if notes and notes["keys"].keys() == wanted.keys():
        return notes
    kept = {given[key].source for key in wanted if key in given}
    if not (extra := [key for key, spec in given.items() if spec.source not in kept]):
        return renaming({key: key for key in given if key in wanted})
    raise EMAError(
        f"The weights have {listing(extra)}, which --like {path} has no place for. Give a folder "
        "of the same model; for one of transformers, that package has to be installed."
    )
