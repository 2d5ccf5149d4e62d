"""Loads a causal language model from the hub or a folder, or takes the user's own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from nnassay._errors import InputError, first_line, missing_extra
from nnassay._seeds import digest
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Codec
from nnassay.runs import folder_here
from nnassay.sites import check_placed, dtype_name, place_of, unwrap, usable_device, weights_hash

ModelSource = str | os.PathLike[str] | tuple[torch.nn.Module, Any]

# Settings that say where a model came from, or how it generates, and not what it computes.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache"}


@dataclass(eq=False)
class Source:
    """A model whose config and tokenizer are at hand, and whose weights load on request.

    Attributes:
        device: One device; or `auto`, to fill the GPUs, then memory, and leave the rest on disk.
        given: The user's own module, if the model came as one.
    """

    name: str
    config: Any
    tokenizer: Any
    device: str
    dtype: str
    given: torch.nn.Module | None = None

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.name, self.tokenizer, self.config)

    @property
    def depth(self) -> int:
        return getattr(self.config, "decoder_layers", None) or self.config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def context(self) -> int:
        """The most tokens that the model takes. Some architectures state no limit."""
        names = ("max_position_embeddings", "max_seq_len")
        limits = [getattr(self.config, name, None) for name in names]
        return next((limit for limit in limits if limit and limit > 0), 2**20)

    def load(self, memory: int) -> LanguageModel:
        """The model, which takes about `memory` bytes for a batch."""
        module = self._read_weights() if self.given is None else self.given
        return LanguageModel(
            self.name, module, self.codec, (self.depth, self.width, self.context), memory
        )

    def hashes(self, model: LanguageModel) -> dict[str, str]:
        """What tells this model from another under the same name."""
        return {"weights": weights_hash(model.module)} | self.identity

    @property
    def identity(self) -> dict[str, str]:
        """The hashes of all but the weights."""
        config = {k: str(v) for k, v in self.config.to_diff_dict().items() if k not in _INCIDENTAL}
        return {
            "architecture": digest(config),
            "tokenizer": digest(self.tokenizer.get_vocab(), self.codec.start),
        }

    def _read_weights(self) -> torch.nn.Module:
        with _explained(
            self.name, "the weights", "It needs safetensors weights; pickles are refused."
        ):
            module, info = transformers.AutoModelForCausalLM.from_pretrained(
                folder_here(self.name),
                dtype=getattr(torch, self.dtype),
                device_map="auto" if self.device == "auto" else None,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(info["missing_keys"]):
            raise InputError(
                f"The checkpoint {self.name} lacks {len(missing)} of the language model's weights "
                f"(such as {missing[0]}), which would be random. Use a causal LM's checkpoint."
            )
        return module if self.device == "auto" else module.to(self.device)


def source_of(model: ModelSource, role: str, device: str | None, dtype: str | None) -> Source:
    """Checks all that can be checked without the weights.

    Args:
        role: Names a model that was given as a module and has no name of its own.
    """
    if isinstance(model, str | os.PathLike):
        return _named(os.fspath(model), _usable(device), dtype or "float32")
    if not (isinstance(model, tuple | list) and len(model) == 2 and callable(model[1])):
        raise InputError(
            f"The {role} must be a name, a folder or a (model, tokenizer) pair, "
            f"not a {type(model).__name__}."
        )
    module = unwrap(model[0]) if isinstance(model[0], torch.nn.Module) else None
    if not isinstance(module, transformers.PreTrainedModel) or module is None:
        raise InputError(f"The {role}'s model must be a transformers causal language model.")
    name = module.config.name_or_path or role
    _check_causal(name, module.config)
    if getattr(getattr(model[0], "active_peft_config", None), "is_prompt_learning", False):
        raise InputError(
            f"The {role} has a prompt-learning adapter, which moves its positions. Use LoRA."
        )
    check_placed(module, role, device, dtype)
    at, kind = place_of(module)
    return Source(
        name, module.config.get_text_config(), model[1], str(at), dtype_name(kind), module
    )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Keeps the loader's bars and advice out of our progress display and one-line errors."""
    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    log.set_verbosity_error()
    hidden = log.is_progress_bar_enabled() and not os.isatty(2)
    if hidden:
        log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if hidden:
            log.enable_progress_bar()


def _usable(device: str | None) -> str:
    if device != "auto":
        return usable_device(device)
    if find_spec("accelerate") is None:
        raise missing_extra("accelerate", "The device auto")
    return device


def _named(name: str, device: str, dtype: str) -> Source:
    name = str(Path(name).expanduser()) if name.startswith("~/") else name
    here = folder_here(name)
    folder = Path(here)
    if folder.is_dir():
        name = os.path.normpath(name)
        if not (folder / "config.json").is_file():
            raise InputError(
                f"The folder {name} has no config.json. Give one that save_pretrained wrote."
            )
    elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(
            f"No model folder {name}. Give a folder, or a hub name like 'owner/model'."
        )
    with _explained(name, "the model", "Check its name on the hub, your access, or the path."):
        config = transformers.AutoConfig.from_pretrained(here, trust_remote_code=False)
    _check_causal(name, config)
    fix = "Save the tokenizer beside the model, with tokenizer.save_pretrained."
    with _explained(name, "the tokenizer", fix):
        tokenizer = transformers.AutoTokenizer.from_pretrained(here, trust_remote_code=False)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name} has no tokenizer files. {fix}")
    return Source(name, config.get_text_config(), tokenizer, device, dtype)


@contextmanager
def _explained(name: str, what: str, fix: str) -> Iterator[None]:
    try:
        with _quiet_transformers():
            yield
    except Exception as error:  # the hub, the tokenizers and safetensors share no base class
        raise InputError(f"Cannot load {what} '{name}': {first_line(error)}. {fix}") from error


def _check_causal(name: str, config: Any) -> None:
    kind = config.model_type
    if config.is_encoder_decoder:
        fault = "an encoder-decoder model"
    elif kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    ):
        fault = "an encoder-only model"
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        kind in modeling_auto.MODEL_MAPPING_NAMES
    ):
        fault = "not a language model that generates text"
    else:
        return
    raise InputError(
        f"{name} ({kind}) is {fault}. Use a causal (decoder-only) language model, "
        "such as openai-community/gpt2."
    )
