"""A loaded language model, with its chain of blocks found by shape and not by architecture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from nnassay._errors import InputError
from nnassay.lm._kernels import quick_kernels
from nnassay.lm._text import Codec, Tokens
from nnassay.sites import edit, place_of, preserved

# A larger batch is no quicker on a CPU, and needs more padding and more memory.
_MOST_TOKENS_ON_CPU = 640


class _Enough(Exception):
    """Ends a forward pass once the wanted block has run."""


class LanguageModel:
    """A transformers causal LM. Layer `i` always means the output of block `i`.

    Attributes:
        memory: About how many bytes one batch may take, beside the weights.
        outer: What `plain_logits` calls: the module, or a wrapper that adds to its forward pass.
    """

    def __init__(
        self, name: str, module: Any, codec: Codec, shape: tuple[int, int, int], memory: int
    ) -> None:
        self.name, self.module, self.codec, self.memory = name, module, codec, memory
        self.depth, self.width, self.context = shape
        self.outer: nn.Module = module
        self.device = place_of(module)[0]
        self.dtype: torch.dtype = module.dtype
        if module.get_output_embeddings() is None:
            raise InputError(
                f"{name} is a {type(module).__name__}, which has no language-model head. "
                "Load it with AutoModelForCausalLM."
            )
        chains = [
            (path, chain)
            for path, chain in module.named_modules()
            if isinstance(chain, nn.ModuleList) and len(chain) == self.depth
        ]
        if not chains:
            raise InputError(
                f"{name} has no ModuleList of its {self.depth} blocks, so it has no layers to "
                "work with. Use a model whose blocks form one chain."
            )
        path, self.blocks = max(chains, key=lambda c: sum(p.numel() for p in c[1].parameters()))
        self.sites = [f"{path}.{layer}" for layer in range(self.depth)]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode without gradients, undone afterwards."""
        with preserved(self.module), torch.no_grad(), ExitStack() as stack:
            self.module.eval()
            # An argument to the outer model does not reach the inner one, which reads its config.
            for config in (getattr(each, "config", None) for each in self.module.modules()):
                if config is not None and getattr(config, "return_dict", True) is False:
                    stack.callback(setattr, config, "return_dict", False)
                    config.return_dict = True
            yield

    def pad(self, sequences: Sequence[Tokens]) -> Tensor:
        """Pads on the right, where a causal model needs no mask and no position moves."""
        longest = max(map(len, sequences))
        rows = [tokens + (self.codec.start,) * (longest - len(tokens)) for tokens in sequences]
        return torch.tensor(rows, device=self.device)

    def batch_size(self, tokens: int, extra: int = 0) -> int:
        """How many sequences of this length go in a batch, at `extra` more bytes for each."""
        # Under 24 floats a unit of width cover a block's widest point; the rest is attention.
        working = tokens * (24 * self.width + 32 * tokens) * 4
        size = self.memory // (working + extra)
        if self.device.type == "cpu":
            size = min(size, _MOST_TOKENS_ON_CPU // tokens)
        return max(1, size)

    def batches(self, lengths: Sequence[int], extra: int = 0) -> Iterator[list[int]]:
        """Indices of sequences of like length, so that little is spent on padding."""
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        start = 0
        while start < len(order):
            batch = order[start : start + self.batch_size(lengths[order[start]], extra)]
            yield batch
            start += len(batch)

    @contextmanager
    def editing(self, changes: Mapping[int, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        """Changes these layers' outputs, for one forward pass."""
        with ExitStack() as stack:
            for layer, change in changes.items():
                # Each block is its own root, which spares a walk through the whole model.
                stack.enter_context(edit(self.blocks[layer], {"": change}))
            yield

    def run(self, **inputs: Any) -> Any:
        """The model's forward pass, with the quickest kernels at hand."""
        with quick_kernels(self.blocks, self.device, self.dtype, self.width):
            return self.module(**inputs)

    def plain_logits(self, ids: Tensor) -> Tensor:
        """[sequence, token, vocabulary], less any tokens that an adapter puts in front."""
        return self.outer(input_ids=ids, use_cache=False).logits[:, -ids.shape[1] :]

    def run_blocks(self, last: int, **inputs: Any) -> Tensor:
        """The output of block `last`, without paying for the blocks above it or for the head."""
        final = []

        def stop(hidden: Tensor) -> Tensor:
            final.append(hidden)
            raise _Enough

        with suppress(_Enough), self.editing({last: stop}):
            self.run(**inputs)
        return final.pop()
