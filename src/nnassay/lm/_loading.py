"""Loads a causal language model from the hub or a folder, or takes the user's own."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from nnassay._errors import InputError, first_line, is_out_of_memory, missing_extra
from nnassay._seeds import digest
from nnassay.lm._model import LanguageModel
from nnassay.lm._text import Codec
from nnassay.models import free_memory
from nnassay.runs import folder_here
from nnassay.sites import check_placed, dtype_name, place_of, unwrap, usable_device, weights_hash

ModelSource = str | os.PathLike[str] | tuple[torch.nn.Module, Any]

# Settings that say where a model came from, or how it generates, and not what it computes.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache"}
_NAME = re.compile(r"(?P<base>(?:[A-Za-z]:[\\/])?[^@:]+)(?:@(?P<revision>[^:]+))?(?::(?P<sub>.+))?")
_NO_PICKLES = "It needs safetensors weights; pickles are refused."


class _Address(NamedTuple):
    """Where a named model's files are: in a folder, or on the hub at one commit."""

    base: str
    commit: str | None = None
    subfolder: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        """For any `from_pretrained`.

        Asked for `main`, transformers would have the hub convert a pickle. A commit prevents that.
        """
        place = {"revision": self.commit, "subfolder": self.subfolder} if self.commit else {}
        name = self.base if self.commit else folder_here(self.base)
        return {"pretrained_model_name_or_path": name, "trust_remote_code": False} | place

    def find(self, file: str) -> Path | None:
        if not self.commit:
            path = Path(folder_here(self.base), file)
            return path if path.is_file() else None
        try:
            return Path(
                cached_file(self.base, file, revision=self.commit, subfolder=self.subfolder)
            )
        except OSError:
            return None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else {}


@dataclass(eq=False)
class Source:
    """A model whose config and tokenizer are at hand, and whose weights load on request.

    Attributes:
        device: One device; or `auto`, to fill the GPUs, then memory, and leave the rest on disk.
        given: The user's own module, if the model came as one.
        wrapper: What it came in, if that adds to its forward pass, as a `PeftModel` may.
        chat_template: That of a vision-language model's processor, if the tokenizer lacks one.
    """

    name: str
    config: Any
    tokenizer: Any
    device: str
    dtype: str
    given: torch.nn.Module | None = None
    wrapper: torch.nn.Module | None = None
    address: _Address | None = None
    chat_template: str | None = None

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.name, self.tokenizer, self.config, self.chat_template)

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
        shape = self.depth, self.width, self.context
        model = LanguageModel(self.name, module, self.codec, shape, memory)
        model.outer = module if self.wrapper is None else self.wrapper
        return model

    def hashes(self, model: LanguageModel) -> dict[str, str]:
        """What tells this model from another under the same name."""
        return {"weights": weights_hash(model.module)} | self.identity

    @property
    def identity(self) -> dict[str, str]:
        """The hashes of all but the weights, and the commit of a model from the hub."""
        config = {k: str(v) for k, v in self.config.to_diff_dict().items() if k not in _INCIDENTAL}
        commit = self.address and self.address.commit
        return {
            "architecture": digest(config),
            "tokenizer": digest(self.tokenizer.get_vocab(), self.codec.start),
        } | ({"commit": commit} if commit else {})

    def _read_weights(self) -> torch.nn.Module:
        assert self.address is not None
        # A model that was let go of just before may still hold its memory.
        free_memory()
        arguments = self.address.arguments
        with _explained(self.name, "the weights", _NO_PICKLES):
            loader = _loader(transformers.AutoConfig.from_pretrained(**arguments))
            module, info = loader.from_pretrained(
                **arguments,
                dtype=getattr(torch, self.dtype),
                device_map="auto" if self.device == "auto" else None,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(info["missing_keys"]):
            raise InputError(
                f"The checkpoint {self.name} lacks {len(missing)} of the language model's weights "
                f"(such as {missing[0]}), which would be random. Use a causal LM's checkpoint."
            )
        with _explained(self.name, "the weights", "Use another device."):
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
    # `torch.compile` and `DataParallel` change no result, and a compiled graph runs no hooks.
    wrapper = next((m for m in model[0].modules() if hasattr(type(m), "get_base_model")), None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError(
            f"The {role} has a prompt-learning adapter, which moves its positions. Use LoRA."
        )
    check_placed(module, role, device, dtype)
    at, kind = place_of(module)
    # A vision-language model comes with a processor, which holds the tokenizer.
    tokenizer, template = model[1], None
    if isinstance(tokenizer, transformers.ProcessorMixin):
        tokenizer, template = tokenizer.tokenizer, tokenizer.chat_template
    config = module.config.get_text_config()
    return Source(
        name, config, tokenizer, str(at), dtype_name(kind), module, wrapper, chat_template=template
    )


@contextmanager
def quiet_transformers() -> Iterator[None]:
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
    address = _address_of(name)
    name = name if address.commit else address.base
    arguments = address.arguments
    with _explained(name, "the model", "Check its name on the hub, your access, or the path."):
        config = transformers.AutoConfig.from_pretrained(**arguments)
    _check_causal(name, config)
    _refuse_pickles(name, address, config)
    fix = "Save the tokenizer beside the model, with tokenizer.save_pretrained."
    with _explained(name, "the tokenizer", fix):
        tokenizer = _tokenizer(address)
        processor = address.json("chat_template.json") if _sees_images(config) else {}
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name} has no tokenizer files. {fix}")
    config, template = config.get_text_config(), processor.get("chat_template")
    return Source(name, config, tokenizer, device, dtype, address=address, chat_template=template)


def _address_of(name: str) -> _Address:
    """From `FOLDER[:SUBFOLDER]` or `OWNER/MODEL[@REVISION][:SUBFOLDER]`."""
    parts = _NAME.fullmatch(name)
    base, revision, subfolder = name, None, ""
    if parts and not Path(folder_here(name)).exists():
        base, revision, subfolder = parts["base"], parts["revision"], parts["sub"] or ""
    if Path(folder_here(base)).is_dir():
        if revision:
            raise InputError(f"{base} is a folder, and only a hub name takes @{revision}. Drop it.")
        folder = os.path.normpath(Path(base, subfolder))
        if not Path(folder_here(folder), "config.json").is_file():
            raise InputError(
                f"The folder {folder} has no config.json. Give one that save_pretrained wrote."
            )
        return _Address(folder)
    if Path(base).exists() or base.startswith((".", "/", "~")) or base.count("/") > 1:
        raise InputError(
            f"No model folder {name}. Give a folder, or a hub name like 'owner/model' or "
            "'owner/model@revision:subfolder'."
        )
    subfolder = subfolder.strip("/")
    with _explained(name, "the model", "Check its name on the hub, your access, or the path."):
        path = cached_file(base, "config.json", revision=revision, subfolder=subfolder)
        # The hub's cache keeps a commit's files in snapshots/COMMIT.
        commit = Path(path).parents[len(Path(subfolder).parts)].name
    return _Address(base, commit, subfolder)


def _refuse_pickles(name: str, address: _Address, config: Any) -> None:
    """Three ways in which transformers would read one even when asked for safetensors."""
    named = getattr(config, "transformers_weights", None) or "model.safetensors.index.json"
    files = [named]
    if named.endswith(".safetensors.index.json"):
        with _explained(name, "the weights", "Save the model again."):
            files = list(address.json(named).get("weight_map", {}).values())
    adapter = address.find("adapter_config.json") and not address.find("adapter_model.safetensors")
    if adapter or not all(str(file).endswith(".safetensors") for file in files):
        raise InputError(f"{name} keeps weights in a pickle. {_NO_PICKLES}")


def _tokenizer(address: _Address) -> Any:
    """A checkpoint in a subfolder often shares the tokenizer at the top of its repository."""
    if address.subfolder and not address.find("tokenizer_config.json"):
        address = address._replace(subfolder="")
    return transformers.AutoTokenizer.from_pretrained(**address.arguments)


def _loader(config: Any) -> Any:
    """A vision-language model without a class for its text side loads whole, and is given text."""
    whole = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and _sees_images(config)
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def _sees_images(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@contextmanager
def _explained(name: str, what: str, fix: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the hub, the tokenizers and safetensors share no base class
        if is_out_of_memory(error):
            fix = "Use a smaller dtype, or the device auto."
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
        kind in modeling_auto.MODEL_MAPPING_NAMES and not _sees_images(config)
    ):
        fault = "not a language model that generates text"
    else:
        return
    raise InputError(
        f"{name} ({kind}) is {fault}. Use a causal (decoder-only) language model, "
        "such as openai-community/gpt2."
    )
