"""Parts that stand in for a model's own for one call, so that the call skips needless work.

The model's forward method still makes the masks, positions, final norm and any soft cap, which
is why the fast path has no code for any one architecture.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnassay.lm._kernels import swapped
from nnassay.lm._model import LanguageModel


class Shortcuts:
    """Starts a model's forward pass above its lower blocks, or runs its head alone."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._skipped = [SkippedBlock(block) for block in model.blocks]
        self._short_head: ShortHead | None = None
        head = model.module.get_output_embeddings()
        self._head_path = next(path for path, each in model.module.named_modules() if each is head)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """A context for a first pass through the real blocks, which shows what they return."""
        with ExitStack() as stack:
            for block, skipped in zip(self._model.blocks, self._skipped, strict=True):
                stack.enter_context(block.register_forward_hook(skipped.learn_form))
            yield

    @contextmanager
    def starting_from(self, layer: int, states: Tensor) -> Iterator[None]:
        """Makes the blocks up to `layer` return `states` at no cost."""
        skipped = self._skipped[: layer + 1]
        try:
            for block in skipped:
                block.state = states
            with swapped(self._model.blocks, {str(i): block for i, block in enumerate(skipped)}):
                yield
        finally:
            for block in skipped:
                block.state = None

    def logits(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits from the last block's [n, width] states, over these tokens or over all."""
        model = self._model
        head = model.module.get_output_embeddings()
        # Offloading replaces the head's `forward`, and leaves it no weights to take rows of.
        plain = type(head) is nn.Linear and not (head._forward_hooks or "forward" in vars(head))
        with ExitStack() as stack:
            stack.enter_context(self.starting_from(model.depth - 1, states[:, None]))
            if tokens is not None and plain:
                if self._short_head is None or self._short_head.tokens is not tokens:
                    self._short_head = ShortHead(head, tokens)
                parent, _, name = self._head_path.rpartition(".")
                holder = model.module.get_submodule(parent)
                stack.enter_context(swapped(holder, {name: self._short_head}))
            ids = torch.full((len(states), 1), model.codec.start, device=model.device)
            logits = model.run(input_ids=ids, use_cache=False).logits[:, 0]
        return (logits if tokens is None or plain else logits[:, tokens]).float()


class SkippedBlock(nn.Module):
    """Returns a state that is already known, in the form that the real block returns it."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.__dict__["block"] = block
        self.arity: int | None = None
        self.state: Tensor | None = None

    def learn_form(self, _: nn.Module, args: Any, output: Any) -> None:
        """A forward hook for the real block."""
        self.arity = None if isinstance(output, Tensor) else len(output)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.state if self.arity is None else (self.state, *[None] * (self.arity - 1))

    def __getattr__(self, name: str) -> Any:
        # Some models ask a block for its kind of attention.
        return getattr(self.__dict__["block"], name)


class ShortHead(nn.Module):
    """The output head's rows for a few tokens."""

    def __init__(self, head: nn.Linear, tokens: Tensor) -> None:
        super().__init__()
        self.tokens = tokens
        self.weight = head.weight[tokens]
        self.bias = None if head.bias is None else head.bias[tokens]

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)
