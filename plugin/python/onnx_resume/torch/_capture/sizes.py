"""Which sizes of a batch may vary, and what the captured graph demands of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
from torch import SymInt, Tensor

from onnx_resume.torch._example import Axes

# Guards against a size that overflows an index.
_HUGE = 2**31 - 1
_MOST_TERMS = 30


def only_excludes(condition: Any) -> bool:
    """PyTorch's operators test for a size of 1 or for equal strides to pick a shortcut, which our nodes do not take."""
    is_above_one = (isinstance(condition, (sympy.Gt, sympy.Lt)) and condition.lts == 1) or (
        isinstance(condition, (sympy.Ge, sympy.Le)) and condition.lts == 2
    )
    return (
        is_above_one
        or bool(condition.has(sympy.Ne))
        or any(abs(each) >= _HUGE for each in condition.atoms(sympy.Integer))
    )


def _fixes_its_sizes(condition: Any) -> bool:
    """As when a feature map is flattened for a linear layer."""
    has_constant = isinstance(condition, sympy.Eq) and any(side.is_Integer and side > 0 for side in condition.args)
    return has_constant and "Mod" not in str(condition)


@functools.lru_cache(1024)
def _terms_in(expression: Any) -> int:
    return 1 + sum(map(_terms_in, expression.args))


def _extents(tensor: Tensor) -> list[Any]:
    """PyTorch declares them as numbers."""
    return list(tensor.shape)


class Simplifier:
    """Fixes an axis of the batch at the example's extent, where PyTorch cannot follow it well."""

    def __init__(self, inputs: Mapping[str, Tensor], demanded: Axes) -> None:
        self._extents = {
            extent.node.expr: extent
            for name, tensor in inputs.items()
            for axis, extent in enumerate(_extents(tensor))
            if isinstance(extent, SymInt) and axis not in (0, *demanded[name])
        }

    def _fix(self, tensors: Iterable[Tensor], is_awkward: Callable[[SymInt], Any]) -> None:
        for extent in (each for tensor in tensors for each in _extents(tensor) if isinstance(each, SymInt)):
            for symbol in extent.node.expr.free_symbols & self._extents.keys() if is_awkward(extent) else ():
                int(self._extents[symbol])

    def before_squeeze(self, tensor: Tensor) -> None:
        """It would keep an axis that is 1 in the example."""
        self._fix([tensor], lambda extent: extent.node.hint == 1)

    def after(self, results: Iterable[Tensor]) -> None:
        """With padding that depends on the size in layer after layer, SymPy would take many minutes."""
        self._fix(results, lambda extent: _terms_in(extent.node.expr) > _MOST_TERMS)


class Sizes:
    def __init__(self, environment: Any, inputs: Mapping[str, Tensor], own: Mapping[Any, str]) -> None:
        """`own` are the conditions that the model's code has tested, with their messages."""
        self._environment, self._own = environment, own
        # Each symbol with an input and an axis that has it.
        self.axes: dict[Any, tuple[str, int]] = {}
        self._known: dict[Any, Any] = {}
        hints = {}
        for name, tensor in inputs.items():
            for axis, extent in enumerate(_extents(tensor)):
                if not isinstance(extent, SymInt):
                    continue
                symbol, solved = extent.node._expr, extent.node.expr
                self._known[symbol] = solved if solved.is_Atom else symbol
                if self._known[symbol].is_Symbol:
                    self.axes.setdefault(self._known[symbol], (name, axis))
                hints[symbol] = sympy.Integer(extent.node.hint)
        fixed = {
            each: hints[each]
            for guard in self._guards()
            if _fixes_its_sizes(guard)
            for each in guard.free_symbols
            if each in hints
        }
        self._known = {symbol: known.xreplace(fixed) for symbol, known in self._known.items()}

    def _guards(self) -> list[Any]:
        return [guard.expr.xreplace(self._known) for guard in getattr(self._environment, "guards", ())]

    def of(self, size: Any) -> Any:
        """A number, or a SymPy expression."""
        if not hasattr(size, "node"):
            return size
        expression = size.node.expr.xreplace(self._known)
        return expression if expression.free_symbols else size.node.pytype(expression)

    def of_input(self, size: Any) -> Any:
        """A number, or a symbol."""
        known = self._known[size.node._expr] if isinstance(size, SymInt) else sympy.Integer(size)
        return int(known) if known.is_Integer else known

    def is_the_models(self, condition: Any) -> bool:
        return condition in self._own

    def conditions(self) -> dict[Any, str]:
        """Each with its message."""
        found = {condition.xreplace(self._known): message for condition, message in self._own.items()}
        for condition in self._guards():
            if not only_excludes(condition):
                found.setdefault(condition, self._message(condition))
        return {
            each: message
            for each, message in found.items()
            if each.free_symbols and each.free_symbols <= self.axes.keys()
        }

    def _message(self, condition: Any) -> str:
        names = {symbol: sympy.Symbol(f"{name}.shape[{axis}]") for symbol, (name, axis) in self.axes.items()}
        return (
            f"the graph was captured for batches with {sympy.sstr(condition.xreplace(names))}. Give such batches, or "
            "export with an example like this one."
        )
