"""A loaded language model, with its chain of blocks found by shape and not by architecture."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nnassay._errors import InputError, is_out_of_memory
from nnassay.lm._kernels import quick_kernels
from nnassay.lm._text import Codec, Tokens
from nnassay.models import evaluating, free_memory
from nnassay.sites import edit, place_of, preserved

Texts = Sequence[tuple[Tokens, Sequence[int]]]
"""Token ids, each with the positions to take a row at."""

TOKENS_A_PASS = 32
"""Reading the weights once costs about as much as computing this many tokens."""

# A larger batch is no quicker on a CPU, and needs more padding and more memory.
_MOST_TOKENS_ON_CPU = 640
_PADDING_A_PASS_ON_GPU = 1024
_MOST_HALVINGS = 10

_Found = TypeVar("_Found")


class _Enough(Exception):
    """Ends a forward pass once the wanted block has run."""


class LanguageModel:
    """A transformers causal LM. Layer `i` always means the output of block `i`.

    Attributes:
        memory: About how many bytes one batch may take, beside the weights.
        outer: What `plain_logits` calls: the module, or a wrapper that adds to its forward pass.
        sites: Each block's path.
        stops: The tokens that end a generated text.
    """

    def __init__(
        self, name: str, module: Any, codec: Codec, shape: tuple[int, int, int], memory: int
    ) -> None:
        self.name, self.module, self.codec, self.memory = name, module, codec, memory
        self.depth, self.width, self.context = shape
        self.outer: nn.Module = module
        self.device = place_of(module)[0]
        self.dtype: torch.dtype = module.dtype
        self.arguments = set(inspect.signature(module.forward).parameters)
        self.cache_argument = "cache" if "cache" in self.arguments else "past_key_values"
        ends = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
        ends = ends if isinstance(ends, list) else [ends]
        self.stops: set[int] = {codec.start, codec.tokenizer.eos_token_id, *ends} - {None}
        self._halvings = 0
        if module.get_output_embeddings() is None:
            raise InputError(
                f"{name} is a {type(module).__name__}, which has no language-model head. "
                "Load it with AutoModelForCausalLM."
            )
        chains = [
            (path, each)
            for path, each in module.named_modules()
            if isinstance(each, nn.ModuleList) and len(each) == self.depth
        ]
        if not chains:
            raise InputError(
                f"{name} has no ModuleList of its {self.depth} blocks, so it has no layers to "
                "work with. Use a model whose blocks form one chain."
            )
        # A vision tower may have as many blocks as the text side, and more weights.
        text_side = set(module.get_decoder().modules())
        path, self.blocks = max(
            chains, key=lambda c: (c[1] in text_side, sum(p.numel() for p in c[1].parameters()))
        )
        self.sites = [f"{path}.{layer}" for layer in range(self.depth)]

    @property
    def virtual_tokens(self) -> int:
        """How many positions a prompt-learning adapter puts in front of each sequence."""
        adapter = getattr(self.outer, "active_peft_config", None)
        return getattr(adapter, "num_virtual_tokens", None) or 0

    def within_memory(
        self, run: Callable[[], _Found], release: Callable[[], None] = lambda: None
    ) -> _Found:
        """Calls `run`, and again with half the batch each time that it runs out of memory.

        Args:
            release: Drops what the caller has cached.
        """
        while True:
            try:
                return run()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here has the traceback let go of the failed pass's tensors.
            release()
            free_memory()
            if self._halvings == _MOST_HALVINGS:
                raise InputError(
                    f"{self.name} runs out of memory on {self.device}, even one sequence at a "
                    "time. Use a smaller dtype, shorter items, or the device auto."
                )
            self._halvings += 1
            self.memory //= 2

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode without gradients, undone afterwards."""
        with preserved(self.module), torch.no_grad(), ExitStack() as stack:
            if self.outer is not self.module:
                stack.enter_context(evaluating(self.outer))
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
        return table_of(rows, longest).to(self.device)

    def batch_size(self, tokens: int, extra: int = 0) -> int:
        """How many sequences of this length go in a batch, at `extra` more bytes for each."""
        # Under 24 floats a unit of width cover a block's widest point; the rest is attention.
        working = tokens * (24 * self.width + 32 * tokens) * 4
        size = self.memory // (working + extra)
        if self.device.type == "cpu":
            size = min(size, (_MOST_TOKENS_ON_CPU >> self._halvings) // tokens)
        return max(1, size)

    def batches(self, lengths: Sequence[int], extra: int = 0) -> Iterator[list[int]]:
        """Indices of sequences of like length, at `extra` more bytes for each."""
        return self.batches_after(
            [0] * len(lengths), lengths, lambda _, width: self.batch_size(width, extra)
        )

    def batches_after(
        self, pasts: Sequence[int], lengths: Sequence[int], most: Callable[[int, int], int]
    ) -> Iterator[list[int]]:
        """Longest first. A batch ends where its padding would cost more than another pass.

        Args:
            pasts: How many cached tokens each sequence follows.
            most: The size of a batch with this longest past and this longest sequence.
        """
        most_padding = TOKENS_A_PASS if self.device.type == "cpu" else _PADDING_A_PASS_ON_GPU
        batch: list[int] = []
        width = padding = past = 0
        for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            padding, past = padding + width - lengths[i], max(past, pasts[i])
            if batch and (len(batch) >= most(past, width) or padding > most_padding):
                yield batch
                batch = []
            if not batch:
                width, padding, past = lengths[i], 0, pasts[i]
            batch.append(i)
        if batch:
            yield batch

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


def table_of(rows: Iterable[Iterable[int]], width: int) -> Tensor:
    """Rows of integers as a tensor, several times as fast as `torch.tensor` makes one."""
    return torch.from_numpy(np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, width))


def columns_of(rows: Iterable[Iterable[int]], width: int) -> Tensor:
    """The transpose of `table_of`, to unpack as indices."""
    return table_of(rows, width).T.contiguous()


def states_at(model: LanguageModel, texts: Texts) -> Tensor:
    """Float32 states on the CPU, as [layer, row, width], with a row for each position given."""
    starts = [0, *accumulate(len(positions) for _, positions in texts)]

    def run() -> Tensor:
        states = torch.empty(model.depth, starts[-1], model.width)
        for batch in model.batches([len(ids) for ids, _ in texts]):
            rows = [row for i in batch for row in range(starts[i], starts[i + 1])]
            states[:, rows] = _batch_states(model, [texts[i] for i in batch]).float().cpu()
        return states

    return model.within_memory(run)


def _batch_states(model: LanguageModel, texts: Texts) -> Tensor:
    """[layer, row, width] from one forward pass, through any wrapper."""
    sequences = [ids for ids, _ in texts]
    where = [(i, position) for i, (_, positions) in enumerate(texts) for position in positions]
    rows, columns = columns_of(where, 2)
    ids = model.pad(sequences)
    taken = torch.empty(
        model.depth, len(where), model.width, dtype=model.dtype, device=model.device
    )

    def keep(layer: int, hidden: Tensor) -> Tensor:
        if hidden.ndim != 3 or (len(hidden), hidden.shape[2]) != (len(sequences), model.width):
            raise InputError(
                f"The blocks of {model.name} put out {tuple(hidden.shape)}, and not one residual "
                "stream of [batch, token, width]. Use a model that has one."
            )
        # An adapter may put tokens of its own in front.
        taken[layer] = hidden[:, -ids.shape[1] :][rows, columns]
        return hidden

    with model.editing({layer: partial(keep, layer) for layer in range(model.depth)}):
        if model.outer is not model.module:
            # PEFT leaves its hooks behind if a pass is ended early.
            short = {"logits_to_keep": 1} if "logits_to_keep" in model.arguments else {}
            model.outer(input_ids=ids, use_cache=False, **short)
        else:
            model.run_blocks(model.depth - 1, input_ids=ids, use_cache=False)
    return taken
