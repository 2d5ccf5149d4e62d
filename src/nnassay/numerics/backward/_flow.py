"""Finds the autograd node whose backward is not the derivative of its forward.

Moving the inputs along a direction moves each tensor by some d. A right backward conserves the
product of gradient and movement: <g_out, d_out> = <g_in, d_in>. The first node that does not is
at fault.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from nnassay.numerics._arithmetic import Float64
from nnassay.numerics._causes import Blame, Cause
from nnassay.numerics._distances import dense, distance, largest
from nnassay.numerics._tape import Edge, Step, Tape, Value
from nnassay.numerics.backward._differences import ROUNDING, Differences, Direction
from nnassay.numerics.backward._lock_step import Float64Run, LockStep
from nnassay.numerics.backward._problem import GradientProblem, autograd_nodes

_Flow = list[tuple[Edge, Tensor]]
_Sent = list[tuple[Any, Any]]
_CUTS = {"detach": "detach", "lift_fresh": "a tensor made from NumPy or Python numbers"}


@dataclass(frozen=True)
class _Motion:
    """Each recorded tensor a step ahead and a step behind."""

    ends: dict[Value, tuple[Tensor, Tensor]]
    step: float

    def moves(self, value: Value) -> bool:
        ahead, behind = self.ends[value]
        return bool(((ahead != behind) & ahead.isfinite()).any())

    def work(self, value: Value, gradient: Tensor) -> tuple[float, float]:
        """<g, d>, and how far rounding could move it."""
        ahead, behind = (dense(end) for end in self.ends[value])
        gradient = dense(gradient).conj()
        rise = (gradient * (ahead - behind)).real.nan_to_num(0, 0, 0).sum().item()
        size = (gradient * ahead).abs().nan_to_num(0, 0, 0).norm().item()
        return rise / (2 * self.step), ROUNDING * size / self.step

    def bends(self, value: Value) -> bool:
        ahead, behind = self.ends[value]
        bend = (ahead + behind - 2 * value.shadow).abs()
        return bool((bend > 0.1 * (ahead - behind).abs() + ROUNDING * value.shadow.abs()).any())


class GradientFlow:
    """One float64 pass, with the gradients that entered and left each node."""

    def __init__(self, differences: Differences) -> None:
        self._differences = differences
        problem = differences.problem
        self._tape = Tape(problem.state.paths, edges=True)
        self._mode = Float64Run(differences.draws, self._tape)
        self._received: dict[Any, _Flow] = {}
        self._sent: dict[Any, _Flow] = {}
        self._steps: list[Step] = []
        self._variables = {id(each) for each in problem.variables.values()}
        self._connected: set[Any] = set(self._variables)
        self._outputs: list[Value] = []
        with ExitStack() as self._hooks:
            ran = problem.run(self._mode, between=self._listen)
        self._received[None] = [
            (
                (id(problem.variables[name]), 0),
                _like(problem.variables[name], self._mode.true(gradient)),
            )
            for name, gradient in ran.gradients.items()
        ]
        read = [value for step in self._steps for value in step.inputs] + self._outputs
        self._values = {value.edge: value for value in reversed(read) if self._in_graph(value)}
        # A reentrant backward pass runs nodes of its own, which no hook of ours sees.
        self._reentrant = _reentrant(self._tape.steps, self._sent)

    def culprit(self, direction: Direction, step: float, miss: float) -> Blame | None:
        """None if no node accounts for the miss by more than rounding could."""
        tapes = [Tape(self._differences.problem.state.paths) for _ in range(2)]
        ends = [
            self._differences.outputs(direction, h, t)
            for h, t in zip((step, -step), tapes, strict=True)
        ]
        routes = [[each.op for each in steps] for steps in (self._steps, *(t.steps for t in tapes))]
        if not routes[0] == routes[1] == routes[2]:
            return None
        alike = list(zip(self._steps, tapes[0].steps, tapes[1].steps, strict=True))
        pairs = {
            value: (up.shadow, down.shadow)
            for at, ahead, behind in alike
            for value, up, down in zip(at.inputs, ahead.inputs, behind.inputs, strict=True)
        }
        pairs |= dict(zip(self._outputs, zip(*ends, strict=True), strict=True))
        motion = _Motion(pairs, step)
        scalars = {at for at, ahead, behind in alike if ahead.plain != behind.plain}
        hidden = None
        for node in sorted(self._sent, key=lambda node: node._sequence_nr()):
            if self._leaks(self._received[node], self._sent[node], motion, miss):
                if node in self._reentrant:
                    hidden = hidden or self._inside(node, motion, scalars)
                    continue
                # A sampler's gradient is that of its distribution, which one draw does not show.
                sampled = self._tape.maker(node).traits.random and not isinstance(
                    node, BackwardCFunction
                )
                return None if sampled else self._blame(node, motion, scalars)
        cut = (self._cut(value, motion, scalars) for value in self._outputs)
        return next(filter(None, cut), None) or self._hook(motion, miss) or hidden

    def _in_graph(self, value: Value) -> bool:
        """Whether a gradient can flow from it to a variable, and not only to a leaf made inside."""
        return value.edge is not None and value.edge[0] in self._connected

    def _inside(self, node: Any, motion: _Motion, scalars: set[Step]) -> Blame:
        step = self._tape.maker(node)
        cuts = (self._cut(value, motion, scalars) for value in step.inputs)
        return next((cut for cut in cuts if cut and cut.source), None) or Blame(
            f"inside {node.name().removesuffix('Backward')}",
            str(step.place),
            Cause.UNKNOWN,
            "check again with use_reentrant=False, or with no checkpoint, to have it named",
        )

    def _listen(self, outputs: list[Tensor]) -> None:
        self._steps = list(self._tape.steps)
        self._outputs = [self._tape.value(each, self._mode.true(each)) for each in outputs]
        read = [value.edge[0] for step in self._steps for value in step.inputs if value.edge]
        graph = autograd_nodes(outputs, [node for node in read if not isinstance(node, int)])
        inner = [node for node in graph if not hasattr(node, "variable")]
        for node in sorted(inner, key=lambda node: node._sequence_nr()):
            edges = [
                (id(n.variable) if hasattr(n, "variable") else n, i) for n, i in node.next_functions
            ]
            if isinstance(node, BackwardCFunction) or any(n in self._connected for n, _ in edges):
                self._connected.add(node)
                self._hooks.enter_context(node.register_prehook(partial(self._receive, node)))
                self._hooks.enter_context(node.register_hook(partial(self._send, node, edges)))

    def _receive(self, node: Any, gradients: Any) -> None:
        self._received[node] = [
            ((node, i), g.clone()) for i, g in enumerate(gradients) if g is not None
        ]

    def _send(self, node: Any, edges: list[Edge], gradients: Any, _: Any) -> None:
        pairs = zip(edges, gradients, strict=True)
        self._sent[node] = [
            (edge, g.clone()) for edge, g in pairs if g is not None and edge[0] in self._connected
        ]

    def _leaks(self, first: _Flow, second: _Flow, motion: _Motion, miss: float) -> bool:
        if any(edge not in self._values for edge, _ in first + second):
            return False
        works = [
            [motion.work(self._values[edge], g) for edge, g in flow] for flow in (first, second)
        ]
        leak = abs(sum(work for work, _ in works[0]) - sum(work for work, _ in works[1]))
        return leak > 0.05 * miss and leak > sum(noise for side in works for _, noise in side)

    def _blame(self, node: Any, motion: _Motion, scalars: set[Step]) -> Blame:
        name, place = self._tape.named(node)
        if isinstance(node, BackwardCFunction):
            return Blame(name, str(place), Cause.WRONG_BACKWARD)
        step = self._tape.maker(node)
        if step in scalars:
            return self._item_before(step, motion)
        if cut := next(filter(None, (self._cut(v, motion, scalars) for v in step.inputs)), None):
            return cut
        kinked = any(motion.bends(self._values[edge]) for edge, _ in self._received[node])
        return Blame(name, str(place), Cause.KINK if kinked else Cause.SINGULAR)

    def _cut(self, value: Value, motion: _Motion, scalars: set[Step]) -> Blame | None:
        """Where a tensor that moves with the inputs left the graph, if it did."""
        if self._in_graph(value) or not motion.moves(value):
            return None
        makers = {made: step for step in self._steps[::-1] for made in step.outputs}
        step = None
        while (maker := makers.get(value.identity)) and maker is not step:
            step = maker
            if step in scalars:
                return self._item_before(step, motion)
            moving = [each for each in step.inputs if motion.moves(each)]
            if not moving or any(map(self._in_graph, moving)):
                break
            value = moving[0]
        if step is None:
            return Blame("a copy made outside the graph", "", Cause.DETACHED)
        return Blame(
            _CUTS.get(step.traits.name, f"{step.name}, run with no graph"),
            str(step.place),
            Cause.DETACHED,
        )

    def _item_before(self, user: Step, motion: _Motion) -> Blame:
        earlier = self._steps[: self._steps.index(user)]
        reads = [
            s
            for s in earlier
            if s.traits.name == "_local_scalar_dense" and any(map(motion.moves, s.inputs))
        ]
        return Blame("item", str((reads or [user])[-1].place), Cause.DETACHED)

    def _hook(self, motion: _Motion, miss: float) -> Blame | None:
        """A hook changes a gradient between the nodes that send it and the one that receives it."""
        sent: dict[Edge, _Flow] = defaultdict(list)
        for edge, gradient in _all(self._sent):
            sent[edge].append((edge, gradient))
        for output, weight in zip(self._outputs, self._differences.problem.weights, strict=True):
            if output.edge:
                sent[output.edge].append((output.edge, weight))
        for edge, gradient in _all(self._received):
            if self._leaks([(edge, gradient)], sent[edge], motion, miss):
                if isinstance(edge[0], int):
                    return Blame("a gradient hook on this tensor", "", Cause.WRONG_BACKWARD)
                name, place = self._tape.named(edge[0])
                return Blame(
                    f"a gradient hook on the result of {name}", str(place), Cause.WRONG_BACKWARD
                )
        return None


def _reentrant(steps: list[Step], nodes: Collection[Any]) -> set[Any]:
    """Those of the graph's custom nodes that ran nodes of another graph."""
    found, outer = set(), None
    for node in (step.node for step in steps if step.node and not hasattr(step.node, "variable")):
        if node in nodes:
            outer = node
        elif isinstance(outer, BackwardCFunction):
            found.add(outer)
    return found


def _like(variable: Tensor, gradient: Tensor) -> Tensor:
    return torch.view_as_complex(gradient.contiguous()) if variable.is_complex() else gradient


def _all(flows: dict[Any, _Flow]) -> Iterator[tuple[Edge, Tensor]]:
    for flow in flows.values():
        yield from flow


def first_departure(problem: GradientProblem, tolerance: float) -> Blame | None:
    """Finds a fault that a lock-step run does not share.

    A few of PyTorch's derivatives, such as that of `prod`, take a safer route under a dispatch
    mode. So the two backward passes are compared node by node, by hooks.
    """
    plain: _Sent = []
    shadowed: _Sent = []
    tape = Tape(problem.state.paths)
    with ExitStack() as hooks:
        problem.run(between=partial(_listen, plain, hooks))
        problem.run(LockStep(Float64(), tape), between=partial(_listen, shadowed, hooks))
    for (_, given), (node, safer) in zip(plain, shadowed, strict=False):
        for real, other in zip(given, safer, strict=False):
            if real is None or other is None or real.shape != other.shape:
                continue
            if (
                distance(
                    dense(real), dense(other).to(torch.promote_types(other.dtype, torch.double))
                )
                > tolerance
            ):
                name, place = tape.named(node)
                return Blame(name, str(place), _cause(dense(real), dense(other)))
    return None


def breaks_where_unused(problem: GradientProblem) -> bool:
    """Whether the gradient stops being finite at entries that no output uses.

    A backward pass that starts from NaN tells. A selection still sends zero to what it left out,
    while a zero that arithmetic made, as at the pole of a sphere, turns into NaN.
    """
    passes: list[dict[int, tuple[list[Tensor], list[Tensor]]]] = [{}, {}]

    def listen(flows: Any, hooks: ExitStack, outputs: list[Tensor]) -> None:
        def note(i: int, *gradients: Any) -> None:
            flows[i] = [[dense(g).clone() for g in each if g is not None] for each in gradients]

        for i, node in enumerate(autograd_nodes(outputs)):
            if not hasattr(node, "variable"):
                hooks.enter_context(node.register_hook(partial(note, i)))

    for flows, upstream in zip(passes, (1, math.nan), strict=True):
        with ExitStack() as hooks:
            problem.run(between=partial(listen, flows, hooks), upstream=upstream)
    for i, (sent, received) in passes[0].items():
        if i not in passes[1] or not all(each.isfinite().all() for each in received):
            continue
        for broken in filter(Tensor.any, (~each.isfinite() for each in sent)):
            for marked in passes[1][i][1]:
                if (marked[broken] if marked.shape == broken.shape else marked).eq(0).any():
                    return True
    return False


def _listen(sent: _Sent, hooks: ExitStack, outputs: list[Tensor]) -> None:
    def note(node: Any, gradients: Any, _: Any) -> None:
        sent.append((node, [None if each is None else each.clone() for each in gradients]))

    for node in autograd_nodes(outputs):
        if not hasattr(node, "variable"):
            hooks.enter_context(node.register_hook(partial(note, node)))


def _cause(real: Tensor, other: Tensor) -> Cause:
    if real.isnan().any():
        return Cause.SINGULAR
    if real.isinf().any():
        return Cause.OVERFLOW
    return Cause.UNDERFLOW if largest(real) < largest(other) else Cause.CANCELLATION
