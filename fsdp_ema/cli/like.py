"""`--like DIR`: taking the config, file names and keys of a model folder for the output.

Throughout, `given` describes the weights that are to be written, and `wanted` the tensors of the
folder, each by key. A *conversion* says how the wanted keys are made from the given ones. See
`_export/huggingface/conversion.py`.
"""

import re
from collections.abc import Iterable, Mapping

from .._base.locations import Location
from .._base.messages import listing
from .._export import safetensors_header
from .._export.huggingface.conversion import Conversion, renaming_recipe
from .._export.huggingface.folder import ModelFolder
from .._export.source import Spec
from .._storage import filesystem
from .._storage.interface import Listing
from .._weights import checkpoint_weights, opening, weight_files
from .._weights.checkpoint_keys import TOP
from .._weights.weight_files import ModelFiles
from ..errors import EMAError
from .config_sandbox import describe_by_config

# The files that are copied to the output: "config.json", "adapter_config.json",
# "generation_config.json", and Python files such as "modeling_llama.py".
_COPIED_FILE = re.compile(r"(adapter_|generation_)?config\.json|\w+\.py")
# A config with one of these keys is that of a transformers or a diffusers model.
_LIBRARY_KEYS = ("architectures", "model_type", "_class_name")
# The names of a whole model's weight files, without ".safetensors". Any other stem is an adapter's.
_WHOLE_MODEL_STEMS = ("model", "diffusion_pytorch_model")
_PEFT_PREFIX = "base_model.model."
# The adapter's name in a peft model's key: "default" in "q.lora_A.default.weight".
_ADAPTER_NAME = re.compile(
    r"\.(?:modules_to_save|lora_\w+|ia3_\w+|trainable_tokens_delta)\.([^.]+)"
)


def _as_in_an_adapter_file(key: str) -> str:
    """Return a peft model's key as peft would write it, but without `_PEFT_PREFIX`.

    peft leaves the adapter's name, "default" in the examples below, out of the keys that it writes.
    """
    # "head.modules_to_save.default.weight" becomes "head.weight".
    key = re.sub(r"\.modules_to_save\.[^.]+", "", key)
    # "q.lora_magnitude_vector.default.weight" becomes "q.lora_magnitude_vector".
    key = re.sub(r"(\.lora_magnitude_vector)\.[^.]+\.weight$", r"\1", key)
    # Any other part that starts with "lora_" or "ia3_" loses the part after it:
    # "q.lora_A.default.weight" becomes "q.lora_A.weight", and "k.ia3_l.default" becomes "k.ia3_l".
    key = re.sub(r"(\.(lora|ia3)_(?!magnitude)\w+)\.[^.]+", r"\1", key)
    return key.removeprefix(_PEFT_PREFIX)


def folder_like(
    path: Location,
    given: Mapping[str, Spec],
    *,
    may_lack_keys: bool,
    is_from_that_folder: bool = False,
    recorded: ModelFolder | None = None,
) -> ModelFolder:
    """Return the description with which the `given` weights make a folder like the one at `path`.

    Raise if they are not the weights of that folder's model, or if the folder has no place for one
    of them. If they are a whole peft model and the folder is an adapter's, only the tensors of
    that adapter need a place.

    Args:
        may_lack_keys: Allow weights that have only some of the folder's keys.
        is_from_that_folder: The weights were read from `path`. If they still have its keys, they
            need no conversion.
        recorded: The folder that the weights' checkpoint describes, whose conversion may fit.
    """
    present = filesystem.children(path)
    files = weight_files.find_in_folder(path, present)
    if files is None:
        raise EMAError(f"--like {path} has no weight files. Give a folder of save_pretrained().")
    values = checkpoint_weights.model_values(opening.open_model_folder(path, files), TOP)
    wanted = {key: lazy.spec for key, lazy in values.items()}
    texts = {}
    for name in sorted(present):
        if _COPIED_FILE.fullmatch(name):
            texts[name] = filesystem.read(path / name).decode()
    config = weight_files.read_json_object(path / "config.json") if "config.json" in texts else {}
    folder = _describe_files(path, present, files, texts, config)

    if is_from_that_folder and given.keys() == wanted.keys():
        return folder
    if files.stem in _WHOLE_MODEL_STEMS:
        folder.conversion = _whole_model_conversion(config, recorded, wanted, given, path)
    else:
        folder.conversion = _adapter_conversion(wanted, given, path, may_lack_keys)
        if recorded and _makes_exactly(recorded, wanted) and not _makes_exactly(folder, wanted):
            folder.conversion = recorded.conversion
    _require_wanted_tensors(folder, wanted, given, path, may_lack_keys)
    return folder


def _makes_exactly(folder: ModelFolder, wanted: Mapping[str, Spec]) -> bool:
    """Return whether the folder has a conversion that gives the wanted keys, and no others."""
    return folder.conversion is not None and folder.conversion["keys"].keys() == wanted.keys()


def _describe_files(
    path: Location,
    present: Listing,
    files: ModelFiles,
    texts: dict[str, str],
    config: Mapping[str, object],
) -> ModelFolder:
    """Return the description of the folder at `path`, with no conversion yet.

    `texts` has the content of each file that is copied, by name.
    """
    folder = ModelFolder(files.stem, can_shard=files.stem in _WHOLE_MODEL_STEMS, files=texts)
    folder.config_has_dtype = "dtype" in config or "torch_dtype" in config
    has_index = folder.index_name in present
    if has_index:
        folder.index = weight_files.read_json_object(path / folder.index_name).get("metadata", {})
    if files.names[0].endswith(".safetensors"):
        folder.metadata = safetensors_header.read_header(path / files.names[0]).metadata
    # A config of neither library is taken for that of a model with the hub's mixin, which cannot
    # open shards.
    if config and config.keys().isdisjoint(_LIBRARY_KEYS) and not has_index:
        folder.can_shard = False
    return folder


def _require_wanted_tensors(
    folder: ModelFolder,
    wanted: Mapping[str, Spec],
    given: Mapping[str, Spec],
    path: Location,
    may_lack_keys: bool,
) -> None:
    """Raise unless the folder's conversion gives each wanted key in its shape.

    With `may_lack_keys`, it may give only some of the keys, but it must give at least one.
    """
    converted = Conversion(folder.conversion, given).specs
    unfit = []
    for key, spec in wanted.items():
        if key in converted:
            if converted[key].shape != spec.shape:
                unfit.append(key)
        elif not may_lack_keys:
            unfit.append(key)
    if unfit or not converted:
        raise EMAError(
            f"--like {path} has {listing(unfit or wanted)}, which the weights lack or have in "
            f"another shape; they have {listing(given)}. Give a folder of the same model. An old "
            "folder may have keys that the model no longer has: load it, and save it again."
        )


def _adapter_conversion(
    wanted: Mapping[str, Spec], given: Mapping[str, Spec], path: Location, may_lack_keys: bool
) -> dict[str, object]:
    """Return the conversion for a peft folder. Raise if it would drop tensors or mix adapters.

    Each wanted key comes from the same given key, or else from its only match, or is skipped.
    `_require_wanted_tensors` decides whether the output may lack a skipped key.
    """
    given_keys_by_file_key: dict[str, list[str]] = {}
    for key in given:
        given_keys_by_file_key.setdefault(_as_in_an_adapter_file(key), []).append(key)
    sources = {}
    for key in wanted:
        fitting = given_keys_by_file_key.get(key.removeprefix(_PEFT_PREFIX), [])
        if key in given:
            sources[key] = key
        elif len(fitting) == 1:
            sources[key] = fitting[0]

    # If no key needed renaming, assume that the weights came from an adapter's file.
    is_from_an_adapter_file = bool(sources) and all(key in given for key in sources)
    if is_from_an_adapter_file:
        keys_to_keep = list(given)
    else:
        # A peft model also has the base model's weights, and perhaps other adapters.
        adapter = _only_adapter_among(sources.values(), path)
        keys_to_keep = [key for key in given if adapter in _ADAPTER_NAME.findall(key)]
        if may_lack_keys:
            # We cannot rename the keys of a method such as LoHa, so the output lacks them. With
            # `may_lack_keys`, `_require_wanted_tensors` allows that, so refuse it here.
            keys_to_keep += [key for key in given if _may_be_of_another_method(key, adapter)]
    advice = (
        "Give a folder of an adapter with the same config and the same save_embedding_layers. "
        "From a training checkpoint, --like supports only LoRA, IA3 and modules_to_save."
    )
    _require_none_lost(keys_to_keep, sources.values(), given, path, advice)
    return renaming_recipe(sources)


def _only_adapter_among(keys: Iterable[str], path: Location) -> str | None:
    """Return the name of the adapter in a peft model's `keys`, or None. Raise for several names."""
    names = {name for key in keys for name in _ADAPTER_NAME.findall(key)}
    if len(names) > 1:
        raise EMAError(
            f"--like {path} would mix the adapters {listing(sorted(names))}. Give a folder that "
            "was saved from only one of them."
        )
    return names.pop() if names else None


def _may_be_of_another_method(key: str, adapter: str | None) -> bool:
    """Return whether `key` may belong to `adapter` under a method whose keys we cannot rename.

    peft puts the adapter's name last or next to last in such keys: "q.hada_w1_a.default",
    "q.oft_R.default.weight". The guess is wrong for a base module that has the adapter's name.
    """
    if _ADAPTER_NAME.search(key):
        return False
    last_parts = key.split(".")[-2:]
    is_adalora_rank = last_parts == ["ranknum", adapter]  # which peft does not save
    return adapter in last_parts and not is_adalora_rank


def _require_none_lost(
    keys: Iterable[str],
    kept_keys: Iterable[str],
    given: Mapping[str, Spec],
    path: Location,
    advice: str,
) -> None:
    """Raise, with `advice`, if one of `keys` would be missing from the output.

    A tied tensor needs only one of its keys among the `kept_keys`.
    """
    kept_ties = {given[key].tie for key in kept_keys}
    lost = [key for key in keys if given[key].tie not in kept_ties]
    if lost:
        raise EMAError(
            f"The weights have {listing(lost)}, which --like {path} has no place for. {advice}"
        )


def _whole_model_conversion(
    config: dict[str, object],
    recorded: ModelFolder | None,
    wanted: Mapping[str, Spec],
    given: Mapping[str, Spec],
    path: Location,
) -> dict[str, object]:
    """Return the conversion for a whole model's folder, or raise if a given tensor would be lost.

    The conversion of the installed transformers is used if it gives exactly the wanted keys. Next
    comes the `recorded` one, since the run may have had a transformers with other modules.
    Otherwise each wanted key is taken from the given key of the same name.
    """
    for described in (describe_by_config(config, given), recorded):
        if described and described.conversion and _makes_exactly(described, wanted):
            return described.conversion
    advice = (
        "Give a folder of the same model; for one of transformers, that package has to be "
        "installed."
    )
    _require_none_lost(given, wanted.keys() & given.keys(), given, path, advice)
    return renaming_recipe({key: key for key in given if key in wanted})
