"""A PEFT adapter's folder: checked before any model loads, and then put on its base."""

import filecmp
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nnassay._errors import InputError, first_line, missing_extra
from nnassay.data import path_of, read_text
from nnassay.runs import folder_here

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# These make PEFT import a module that the file names, or read other adapters in any format.
_REFUSED = ("megatron_config", "adapters")


@dataclass(frozen=True)
class Adapter:
    """A folder that PEFT's `save_pretrained` wrote."""

    folder: Path
    config: dict[str, Any]

    @classmethod
    def read(cls, given: str | os.PathLike[str]) -> "Adapter":
        folder = path_of(given)
        if not (folder / _CONFIG).is_file():
            inside = sorted(folder.glob(f"*/{_CONFIG}"))
            fault = f"has no {_CONFIG}" if folder.is_dir() else "is not a folder"
            fix = inside[0].parent if inside else "the folder that PEFT's save_pretrained wrote"
            raise InputError(f"The adapter {folder} {fault}. Give {fix}.")
        _check_weights(folder)
        return cls(folder, _read_config(folder / _CONFIG))

    @property
    def base(self) -> str:
        """The model that it says it was made for; blank if it does not say."""
        return str(self.config.get("base_model_name_or_path") or "")

    def check_base(self, model: str, *, any_base: bool) -> list[str]:
        """Raises if it was made for another model. Returns a note if the names cannot tell."""
        if not self.base:
            return []
        made_for, given = Path(self.base), Path(model)
        if made_for.is_dir() and given.is_dir():
            same = _same_weights(made_for, given)
            another = not same
        else:
            same = made_for.name.casefold() == given.name.casefold()
            another = not same and _is_hub_name(self.base) and _is_hub_name(model)
        if another and not any_base:
            raise InputError(
                f"The adapter {self.folder} was made for another base model, {self.base}, and not "
                f"for {model}. Give that as the model, or add --any-base (any_base=True) if you "
                "mean to try it on this one."
            )
        if same:
            return []
        return [f"The adapter names {self.base} as its base, and was put on {model}."]

    def check_config(self) -> list[str]:
        """Raises unless PEFT can read the config. Returns its warnings, as of unknown keys."""
        peft = _import_peft()
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                peft.PeftConfig.from_pretrained(str(self.folder))
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"PEFT cannot read {self.folder / _CONFIG}: {first_line(error)}. Restore the "
                    "file as PEFT wrote it, or upgrade PEFT."
                ) from None
        return [f"PEFT warns of {_CONFIG}: {each.message}" for each in caught]

    def tokenizer(self, of_base: Any) -> Any:
        """The one saved beside it, which may have other tokens or another chat template."""
        if not (self.folder / "tokenizer_config.json").is_file():
            return of_base
        import transformers

        fix = "Save it there again, or remove its files to use the base model's."
        try:
            own = transformers.AutoTokenizer.from_pretrained(
                folder_here(self.folder), trust_remote_code=False
            )
        except Exception as error:  # tokenizers share no base class of errors
            raise InputError(
                f"Cannot load the tokenizer in {self.folder}: {first_line(error)}. {fix}"
            ) from error
        if len(own) <= len(own.get_added_vocab()):
            raise InputError(f"The tokenizer in {self.folder} has lost its vocabulary. {fix}")
        return own

    def put_on(self, module: Any, name: str) -> Any:
        """The `PeftModel`. PEFT itself only warns of weights that it misses or leaves over."""
        peft = _import_peft()
        if any(weight.is_meta for weight in module.parameters()):
            raise InputError(
                f"{name} does not fit on the devices at hand, and an adapter cannot be put on "
                "offloaded weights. Use more GPUs, a smaller dtype, or the device cpu."
            )
        if getattr(module, "peft_config", None):
            raise InputError(
                f"{name} holds an adapter beside its weights. Give the base model's own folder."
            )
        made_for = f", {self.base}" if self.base not in ("", name) else ""
        misfit = f"The adapter {self.folder} does not fit {name}"
        fix = f"Give the base model that it was made for{made_for}."
        # Each weight is copied to its layer's device, of which a model may have several.
        folder, options = folder_here(self.folder), {"torch_device": "cpu"}
        try:
            grown = self._resize(module)
            with warnings.catch_warnings(action="ignore"):
                adapted = peft.PeftModel.from_pretrained(module, folder, **options)
                keys = adapted.load_adapter(folder, "default", **options)
        except Exception as error:  # each kind of adapter fails in its own way
            lines = [line.strip(" \t.") for line in str(error).splitlines() if "mismatch" in line]
            raise InputError(f"{misfit}: {next(iter(lines), first_line(error))}. {fix}") from error
        if keys.missing_keys:
            raise InputError(f"{misfit}: it has no weights for {keys.missing_keys[0]}. {fix}")
        # PEFT loads a prompt's embeddings apart, and 0.17 lists them as left over all the same.
        if extra := [key for key in keys.unexpected_keys if key != "prompt_embeddings"]:
            raise InputError(f"{misfit}: there is no place for {extra[0]}. {fix}")
        if grown and _lacks_rows(adapted):
            raise InputError(
                f"The adapter {self.folder} adds {grown} token(s), and holds only some of their "
                "weights. Save it again with save_pretrained(..., save_embedding_layers=True)."
            )
        return adapted

    def _resize(self, module: Any) -> int:
        """Gives the embeddings as many rows as the adapter saved. Returns how many it added.

        New rows are NaN, so that one which the adapter does not fill cannot pass for trained.
        """
        layers = (module.get_input_embeddings(), module.get_output_embeddings())
        names = {
            f"base_model.model.{path}{inner}.weight"
            for path, layer in module.named_modules()
            if layer in layers
            for inner in ("", ".base_layer", ".token_adapter.base_layer")
        }
        with safe_open(folder_here(self.folder / _WEIGHTS), "np") as weights:
            shapes = [weights.get_slice(name).get_shape() for name in names & {*weights.keys()}]
        had, width = layers[0].weight.shape
        rows = max((shape[0] for shape in shapes if shape[1:] == [width]), default=had)
        if rows != had:
            module.resize_token_embeddings(rows, mean_resizing=False)
            for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
                layer.weight.data[had:] = float("nan")
        return max(rows - had, 0)


def _lacks_rows(adapted: Any) -> bool:
    """Whether the logits after the last token of the vocabulary are NaN."""
    import torch

    last = torch.tensor([[adapted.config.get_text_config().vocab_size - 1]], device=adapted.device)
    with torch.no_grad():
        return bool(adapted(input_ids=last).logits.isnan().any())


def _import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise missing_extra("peft", "An adapter") from error
    return peft


def _check_weights(folder: Path) -> None:
    fix = "Save it again with PEFT's save_pretrained."
    if not (folder / _WEIGHTS).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        why = ", and adapter_model.bin is a pickle, which is refused" if pickled else ""
        raise InputError(f"The adapter {folder} has no weights: {_WEIGHTS} is missing{why}. {fix}")
    try:
        with safe_open(folder / _WEIGHTS, "np") as weights:
            names = weights.keys()
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{folder / _WEIGHTS} is damaged, or is a Git LFS pointer: {first_line(error)}. {fix}"
        ) from None
    if not names:
        raise InputError(f"The adapter {folder} has no weights: {_WEIGHTS} is empty. {fix}")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno} is not valid JSON. Correct it.") from None
    if not isinstance(config, dict) or "peft_type" not in config:
        raise InputError(f"{path} names no peft_type. Give a folder that PEFT wrote.")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(
            f"{path} is for the task type {config['task_type']}, and not for a causal language "
            "model. Load it yourself, and call nnassay.reliance with a metric."
        )
    if refused := [key for key in _REFUSED if config.get(key)]:
        raise InputError(
            f"{path} sets {refused[0]}, which would load other code or files. If you trust them, "
            "load it yourself, and give nnassay.reliance the (model, tokenizer) pair."
        )
    return config


def _same_weights(first: Path, second: Path) -> bool:
    names = [path.name for path in second.glob("*.safetensors")]
    return first.samefile(second) or filecmp.cmpfiles(first, second, names, False)[0] == names


def _is_hub_name(name: str) -> bool:
    is_path = name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1
    return not is_path and not Path(name).exists()
