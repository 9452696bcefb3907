"""A model's stack of blocks: where it is, how a block is called, and a stand-in for one that another party holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from splitfl.engines.torch.splitter.unknown import Unknown

# An argument's number or keyword, and its place in a tuple if it is in one.
Path = tuple[int | str, int | None]


class Stop(Exception):
    """A party's work is done, in the middle of the model's `forward`."""


class Output(NamedTuple):
    """One of the things that a block returns."""

    is_tensor: bool
    # An argument of its shape, if there is one.
    like: Path | None = None
    # It is that very argument, handed on.
    is_same: bool = False


class Returns(NamedTuple):
    is_tuple: bool
    outputs: tuple[Output, ...]


class Stack(NamedTuple):
    path: str
    # By block.
    returns: tuple[Returns, ...]

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.path).children())

    def block_of(self, name: str) -> int | None:
        inside = name.startswith(f"{self.path}.")
        return int(name.removeprefix(f"{self.path}.").partition(".")[0]) if inside else None


def candidates(model: Any) -> list[str]:
    """The lists of modules, the heaviest first. Of an encoder with a decoder, the encoder's."""
    within = set((model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model).modules())
    lists = {path: one for path, one in model.named_modules() if isinstance(one, nn.ModuleList) and one in within}
    outermost = [path for path in lists if not any(path.startswith(f"{other}.") for other in lists)]
    return sorted(outermost, key=lambda path: -sum(weight.numel() for weight in lists[path].parameters()))


def watch(model: nn.Module, paths: Sequence[str], run: Callable[[], Any]) -> Stack | None:
    """The first of `paths` whose modules `run` calls once each, in order."""
    calls: dict[str, list[tuple[int, Returns]]] = {path: [] for path in paths}

    def recorder(path: str, index: int) -> Callable[..., None]:
        return lambda _, args, kwargs, result: calls[path].append((index, _returns(arguments(args, kwargs), result)))

    with ExitStack() as hooks:
        for path in paths:
            for index, block in enumerate(model.get_submodule(path).children()):
                hooks.enter_context(block.register_forward_hook(recorder(path, index), with_kwargs=True))
        run()
    for path, seen in calls.items():
        if seen and [index for index, _ in seen] == list(range(len(list(model.get_submodule(path).children())))):
            return Stack(path, tuple(returns for _, returns in seen))
    return None


def arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Path, Tensor]:
    """The tensors among them."""
    found: dict[Any, Any] = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        found |= {(key, i): one for i, one in enumerate(value)} if type(value) is tuple else {(key, None): value}
    return {path: value for path, value in found.items() if isinstance(value, Tensor)}


def replaced(args: Sequence[Any], kwargs: dict[str, Any], values: dict[Path, Tensor]) -> tuple[tuple, dict[str, Any]]:
    def new(key: int | str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(values.get((key, index), one) for index, one in enumerate(value))
        return values.get((key, None), value)

    return tuple(new(*pair) for pair in enumerate(args)), {key: new(key, value) for key, value in kwargs.items()}


def outputs(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def stand_in(returns: Returns, index: int, given: dict[Path, Tensor]) -> list[Any]:
    """What the block would return, with each tensor that it computes unknown. Its source is (block, output)."""
    device, found = next(iter(given.values())).device, list[Any]()
    for number, output in enumerate(returns.outputs):
        like = given.get(output.like) if output.like else None
        if output.is_same or not output.is_tensor:
            found.append(like)
        else:
            found.append(Unknown(() if like is None else like.shape, torch.float32, device, (index, number)))
    return found


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier:
            vars(module)["forward"] = earlier


def _returns(given: dict[Path, Tensor], result: Any) -> Returns:
    found = []
    for number, value in enumerate(outputs(result)):
        if not isinstance(value, Tensor):
            found.append(Output(False))
            continue
        # A block may compute its hidden state in place.
        same = next((path for path, one in given.items() if one is value and number), None)
        like = next((path for path, one in given.items() if (one.shape, one.dtype) == (value.shape, value.dtype)), None)
        found.append(Output(True, same or like, same is not None))
    return Returns(isinstance(result, tuple | list), tuple(found))
