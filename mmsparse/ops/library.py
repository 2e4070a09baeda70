"""Makes ops known to `torch.library`, as `torch.ops.mmsparse.NAME`, so that they can be traced.

Eager calls skip the dispatcher, which costs more than a small kernel. Exported files hold these
names and schemas, so a parameter may only be added at the end, with a default.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import index
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_LIBRARY = torch.library.Library("mmsparse", "DEF")
_SIMPLE: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    Sequence[int]: "SymInt[]",
    Sequence[float]: "float[]",
    Sequence[str]: "str[]",
}
_TYPES = _SIMPLE | {kind | None: f"{name}?" for kind, name in _SIMPLE.items()}


def tracing() -> bool:
    """Whether this thread is in torch.compile or torch.export. `is_compiling` means any thread."""
    return is_compiling() and (
        is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None
    )


class Composite:
    """An argument that crosses the dispatcher as tensors and numbers."""

    __slots__ = ()
    _PARTS: tuple[tuple[str, str], ...]  # the schema's type and name of each

    def _parts(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @classmethod
    def _of_parts(cls, *parts: Any) -> Any:
        raise NotImplementedError


def kept_with(tensor: Tensor, key: Hashable, make: Callable[[Tensor], T]) -> T:
    """`make(tensor)`, kept on the tensor, so that traced ops share what they derive from it."""
    if type(tensor) is not Tensor:
        return make(tensor)
    if not tensor.is_inference():
        key = key, tensor._version
    elif "_mmsparse_own" not in tensor.__dict__:  # nothing shows when these change
        return make(tensor)
    kept = tensor.__dict__.get("_mmsparse_kept")
    if kept is None or kept[0] != key:
        kept = tensor.__dict__["_mmsparse_kept"] = key, make(tensor.detach())  # so, no cycle
    return kept[1]


def own(tensor: Tensor) -> Tensor:
    """Marks an op's result as one that nobody changes, for `kept_with`."""
    tensor.__dict__["_mmsparse_own"] = True
    return tensor


def constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unknown_size(like: Tensor) -> Any:
    """In a shape rule, a size that depends on the data.

    By default `new_dynamic_size` has torch.compile break the graph, which in a sparse network
    would be at every strided layer.
    """
    shapes = getattr(getattr(like, "fake_mode", None), "shape_env", None)
    if shapes is None:
        return torch.library.get_ctx().new_dynamic_size()
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = shapes.create_unbacked_symint()
    _constrain_range_for_size(size, min=0, max=None)
    return size


def _tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _fresh(results: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """The results as shape rules promise them: contiguous, and each in memory of its own."""
    taken = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
    fresh = []
    for result in results:
        result = result.contiguous()
        if result.storage_offset() or result.untyped_storage().data_ptr() in taken:
            result = result.clone()
        taken.add(result.untyped_storage().data_ptr())
        fresh.append(result)
    return fresh


class _Signature:
    """A function's parameters, as Python has them and as the dispatcher does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        self.names = tuple(signature.parameters)
        self.kinds = tuple(p.annotation for p in signature.parameters.values())
        self.composite = tuple(kind not in _TYPES for kind in self.kinds)
        self.defaults = {
            name: p.default for name, p in signature.parameters.items() if p.default is not p.empty
        }
        returned = signature.return_annotation
        self.named_results = returned if hasattr(returned, "_fields") else None
        self.results = len(getattr(returned, "_fields", getattr(returned, "__args__", "1")))
        self.flat = list(self._flat_parameters())

    def _flat_parameters(self) -> Iterator[tuple[str, str]]:
        for name, kind in zip(self.names, self.kinds, strict=True):
            if kind in _TYPES:
                yield _TYPES[kind], name
            else:
                yield from ((part_type, f"{name}_{part}") for part_type, part in kind._PARTS)

    def schema(self, with_defaults: bool) -> str:
        def default(name: str) -> str:
            value = self.defaults[name]
            return f'"{value}"' if isinstance(value, str) else repr(value).replace("()", "[]")

        return ", ".join(
            f"{kind} {name}={default(name)}"
            if with_defaults and name in self.defaults
            else f"{kind} {name}"
            for kind, name in self.flat
        )

    def named(self, flat: Sequence[Any]) -> dict[str, Any]:
        """The function's arguments. The dispatcher leaves out last ones that have their default."""
        named, position = dict(self.defaults), 0
        for name, kind, composite in zip(self.names, self.kinds, self.composite, strict=True):
            count = len(kind._PARTS) if composite else 1
            if parts := flat[position : position + count]:
                named[name] = kind._of_parts(*parts) if composite else parts[0]
            position += count
        return named


def _define(name: str, schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mmsparse::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.mmsparse, name).default


def _repeating_backward(name: str, function: Callable[..., Any], signature: _Signature) -> Any:
    """An op that runs `function` again, and then its own backward pass."""

    def kernel(grads: list[Tensor], wanted: list[int], *flat: Any) -> list[Tensor]:
        keys = torch._C.DispatchKey
        # Kernels are called with autograd's dispatch keys turned off.
        with (
            torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
            torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
            torch.enable_grad(),
        ):
            values = [
                x.detach().requires_grad_(i in wanted) if i in wanted or _learns(x) else x
                for i, x in enumerate(flat)
            ]
            results = _tuple(function(**signature.named(values)))
            inputs = [values[i] for i in wanted]
            found = torch.autograd.grad(results[0], inputs, grads[0], materialize_grads=True)
        return _fresh(found, [*grads, *flat])

    def shapes(grads: list[Tensor], wanted: list[int], *flat: Any) -> list[Tensor]:
        return [flat[i].new_empty(flat[i].shape) for i in wanted]

    schema = f"(Tensor[] grads, int[] wanted, {signature.schema(False)}) -> Tensor[]"
    return _define(f"_{name}_backward", schema, kernel, shapes)


def _learns(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _register_gradients(
    name: str,
    function: Callable[..., Any],
    signature: _Signature,
    gradients: Sequence[str],
    backward: Callable[..., Sequence[Tensor | None]] | None,
    keeps: Sequence[int],
) -> None:
    places = [[flat_name for _, flat_name in signature.flat].index(one) for one in gradients]
    repeat = _repeating_backward(name, function, signature) if places and not backward else None

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = _tuple(output)
        ctx.mark_non_differentiable(*outputs[bool(places) :])
        if places:
            ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
            tensors = [x if isinstance(x, Tensor) else None for x in inputs]
            ctx.save_for_backward(*tensors, *(outputs[i] for i in keeps))

    def differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        flat = [other if x is None else x for x, other in zip(saved, ctx.others, strict=False)]
        wanted = [i for i in places if i < len(needed) and needed[i]]
        if repeat is not None:
            found = dict(zip(wanted, repeat([grad], wanted, *flat), strict=True)) if wanted else {}
        elif backward is not None:
            flags = [i in wanted for i in places]
            every = backward(grad, flags, *saved[len(flat) :], **signature.named(flat))
            found = {i: one for i, one in zip(places, every, strict=True) if i in wanted}
        return tuple(found.get(i) for i in range(len(needed)))

    torch.library.register_autograd(
        f"mmsparse::{name}", differentiate, setup_context=remember, lib=_LIBRARY
    )


def operator(
    shapes: Callable[..., Any],
    gradients: Sequence[str] = (),
    *,
    name: str | None = None,
    backward: Callable[..., Sequence[Tensor | None]] | None = None,
    keeps: Sequence[int] = (),
) -> Callable[[F], F]:
    """Registers a function of annotated tensors, numbers and `Composite`s that returns tensors.

    Args:
        shapes: Takes the arguments by name, and gives empty tensors like the results.
        gradients: The arguments that get a gradient from the first result.
        backward: Gives those from `(grad, needed, *kept results, **arguments)`, through other
            operators. Without it, a traced backward pass first repeats the forward one.
        keeps: The numbers of the results that `backward` takes.
    """

    def register(function: F) -> F:
        op_name, signature = name or function.__name__, _Signature(function)
        names, composite, defaults = signature.names, signature.composite, signature.defaults
        single, named_results = signature.results == 1, signature.named_results

        def kernel(*flat: Any) -> Any:
            with torch.no_grad():
                results = _fresh(_tuple(function(**signature.named(flat))), flat)
            return results[0] if single else tuple(results)

        schema = f"({signature.schema(True)}) -> ({', '.join(['Tensor'] * signature.results)})"
        op = _define(op_name, schema, kernel, lambda *flat: shapes(**signature.named(flat)))
        _register_gradients(op_name, function, signature, gradients, backward, keeps)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not tracing():
                return function(*args, **kwargs)
            given = {**defaults, **dict(zip(names[: len(args)], args, strict=True)), **kwargs}
            flat: list[Any] = []
            for key, has_parts in zip(names, composite, strict=True):
                flat += given[key]._parts() if has_parts else [given[key]]
            return named_results(*op(*flat)) if named_results else op(*flat)

        # The compiler counts its compilations for each code object.
        call.__code__ = call.__code__.replace(co_name=op_name)
        return cast(F, functools.wraps(function)(call))

    return register


def size(value: Any) -> int:
    """`operator.index`, unless that would tie a traced size to its example's value."""
    return value if tracing() or isinstance(value, torch.SymInt) else index(value)
