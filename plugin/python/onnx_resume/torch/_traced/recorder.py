"""Stands between an optimizer's step and the trace. It knows equal values, and decides each branch as it is told."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from onnx_resume._native import UnsupportedError
from onnx_resume.torch._capture.guards import function_name
from onnx_resume.torch._capture.places import Site, caller, described
from onnx_resume.torch._traced.numbers import Number, number_in, refuse_to_read

_MOST_DECISIONS = 32
# The keyword of the number that multiplies an operator's second tensor, and how many tensors it has.
_FACTORS = {"add": ("alpha", 2), "sub": ("alpha", 2), "addcmul": ("value", 3), "addcdiv": ("value", 3)}
_FOR_ONE = {"norm": torch.linalg.vector_norm, "maximum": Tensor.clamp_min, "minimum": Tensor.clamp_max}
_FOR_ONE |= {"maximum_": Tensor.clamp_min_, "minimum_": Tensor.clamp_max_, "pow": torch.pow}


class _Origin(NamedTuple):
    # The same for two values that were computed alike.
    digest: int
    # A bit for each weight that it depends on.
    sources: int = 0
    # The weight whose own value it is. It may also depend on sums over all of them.
    owner: int | None = None


class Condition(NamedTuple):
    holds: Tensor
    owner: int | None
    site: Site


class Recorder(TorchFunctionMode):
    def __init__(self, assertions: Mapping[Any, bool]) -> None:
        """At a position in the code that is among the `assertions`, the other way would raise an exception."""
        super().__init__()
        self._assertions = assertions
        self._digests: dict[str, int] = {}
        self._origins: dict[int, tuple[_Origin, Tensor]] = {}
        # The ids of the tensors that stand for parameters.
        self.weights: set[int] = set()
        self._forced: Mapping[int, bool] = {}
        self.conditions: dict[int, Condition] = {}
        self._decisions: dict[int, bool] = {}
        # Of the latest: the code and the instruction, and the outcome.
        self.last_decision: tuple[Any, bool] | None = None

    def begin(self, forced: Mapping[int, bool]) -> None:
        """Any other condition is taken to be false."""
        self._forced, self._decisions, self.last_decision = forced, {}, None

    def decisions_of(self, owner: int | None) -> dict[int, bool]:
        """Those of this step that bear on that weight."""
        return {key: each for key, each in self._decisions.items() if self.conditions[key].owner in (None, owner)}

    def declare(self, tensor: Tensor, name: str, owner: int | None) -> None:
        self._set(tensor, _Origin(self._digest(name), 0 if owner is None else 1 << owner, owner))

    def digest_of(self, tensor: Tensor) -> int:
        with torch._C.DisableTorchFunction():
            view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            return self._digest((self._origin(tensor).digest, view))

    def _digest(self, description: Any) -> int:
        return self._digests.setdefault(repr(description), len(self._digests))

    def _set(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins[tensor.untyped_storage()._cdata] = (origin, tensor)

    def _origin(self, tensor: Tensor) -> _Origin:
        address = tensor.untyped_storage()._cdata
        return self._origins.setdefault(address, (_Origin(self._digest(address)), tensor))[0]

    def _decide(self, tensor: Tensor) -> bool:
        site, frame = caller(), sys._getframe()
        while frame.f_back and frame.f_code.co_filename != site[0]:
            frame = frame.f_back
        if (position := (frame.f_code, frame.f_lasti)) in self._assertions:
            return self._assertions[position]
        key, owner = self.digest_of(tensor), self._origin(tensor).owner
        if key not in self.conditions:
            self.conditions[key] = Condition(tensor.reshape(()).to(torch.bool, copy=True), owner, site)
        outcome = self._decisions.setdefault(key, self._forced.get(key, False))
        if sum(self.conditions[each].owner == owner for each in self._decisions) > _MOST_DECISIONS:
            raise too_many_paths(site)
        self.last_decision = (position, outcome)
        return outcome

    def _for_each(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = _FOR_ONE.get(name) or getattr(Tensor, name)
        if "scalars" in kwargs:
            args, kwargs = [*args, kwargs["scalars"]], {}
        results = []
        for at in range(next(len(each) for each in args if isinstance(each, (list, tuple)))):
            own = [each[at] if isinstance(each, (list, tuple)) else each for each in args]
            factor = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
            results.append(self._apply(function, name, own, {**kwargs, **factor}))
        return results

    def _with_tensors(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Where an operator takes a traced number, it gets a tensor."""
        if name.rstrip("_") in _FACTORS:
            key, count = _FACTORS[name.rstrip("_")]
            if len(args) > count:  # An old spelling.
                kwargs[key] = args.pop(1)
            if isinstance(kwargs.get(key), (Number, Tensor)):
                args[1] = self._apply(torch.mul, "mul", [args[1], kwargs.pop(key)], {})
        has_number = any(type(each) is Number for each in tree_leaves((args, kwargs)))

        def converted(item: Any) -> Any:
            if type(item) is Number:
                return self._apply(Tensor.to, "to", [item.tensor, torch.float32], {})
            is_bound = has_number and name.startswith(("clamp", "clip")) and isinstance(item, (int, float))
            return self._apply(torch.scalar_tensor, "scalar_tensor", [item], {}) if is_bound else item

        return tree_map(converted, (args, kwargs)) if has_number else (args, kwargs)

    def _apply(self, function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if name in ("tensor", "as_tensor") and type(args[0]) is Number:
            return self._apply(Tensor.to, "to", [args[0].tensor, kwargs.get("dtype") or torch.float32], {"copy": True})
        args, kwargs = self._with_tensors(name, list(args), dict(kwargs))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        versions, origins = [each._version for each in tensors], [self._origin(each) for each in tensors]
        call = name, tree_map(lambda each: [self.digest_of(each)] if isinstance(each, Tensor) else each, (args, kwargs))
        result = function(*args, **kwargs)

        owners = {each.owner for each in origins} - {None}
        owner = owners.pop() if len(owners) == 1 else None
        if owner is not None and any(each.sources and not each.sources >> owner & 1 for each in origins):
            owner = None
        sources = functools.reduce(operator.or_, (each.sources for each in origins), 0)
        changed = [each for each, version in zip(tensors, versions) if each._version != version]
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        made = [each for each in made if each.untyped_storage()._cdata not in self._origins]
        for index, tensor in enumerate(changed + made):
            self._set(tensor, _Origin(self._digest((call, index)), sources, owner))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in ("__bool__", "is_nonzero"):
            return self._decide(args[0])
        if name in ("__float__", "__int__", "__index__", "numpy", "tolist"):
            refuse_to_read()
        if name in ("allclose", "equal"):
            with self:
                return bool((torch.isclose if name == "allclose" else torch.eq)(*args, **kwargs or {}).all())
        if name == "item":
            with self:
                return bool(args[0]) if args[0].dtype == torch.bool else number_in(args[0])
        if name == "requires_grad" and id(args[0]) in self.weights:
            return True
        if name == "data":
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._apply(Tensor.copy_, "copy_", args, {})
        if func.__name__ in ("__get__", "__set__") and name not in ("T", "mT"):
            return func(*args)
        return self._apply(func, name, args, kwargs or {})


def too_many_paths(site: Site) -> UnsupportedError:
    return UnsupportedError(
        f"the optimizer's step can go too many ways, as at {described(site)}. Write such choices with torch.where."
    )
