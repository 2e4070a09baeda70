"""Replays real calls of every entry point of mmsparse._ext, mutated as mutated_calls.py says."""

import math
import warnings

import pytest
import torch
from ext_calls import entry_points, recorded_calls
from mutated_calls import SCALE, SEED, Mutant, announcer, describe, shifted
from torch._subclasses import FakeTensorMode

from mmsparse import ops
from mmsparse.ops.ext_loader import ext

CALLS = {"cpu": 100, "cuda": 40}  # of each entry point


@pytest.fixture
def announce(tmp_path_factory):
    with announcer(tmp_path_factory.getbasetemp()) as write:
        yield write


def assert_ops_work(device):
    x, rows = torch.randn(9, 4), torch.tensor([[8, 0], [3, 3]])
    assert torch.equal(ops.gather_rows(x.to(device), rows.to(device)).cpu(), x[rows])


def test_every_entry_point_is_recorded(device):
    assert set(recorded_calls(device)) == entry_points(device)


@pytest.mark.parametrize("name", sorted(entry_points("cuda")))
def test_mutated_calls_return_or_are_refused(name, device, announce):
    if name not in entry_points(device):
        pytest.skip("only CUDA has this kernel")
    calls, function, returned = recorded_calls(device)[name], getattr(ext, name), 0
    for number in range(math.ceil(CALLS[device] * SCALE)):
        mutant = Mutant(calls[number % len(calls)], f"{SEED} {name} {number}")
        arguments = mutant.arguments(device)
        text = f"{name}, call {number} of seed {SEED}, {mutant.applied}: {describe(arguments)}"
        announce(text)
        try:
            function(*arguments)
            returned += 1
            if device == "cuda":
                torch.cuda.synchronize()
        except (TypeError, ValueError, torch.OutOfMemoryError):
            pass
        except Exception as error:
            raise AssertionError(text) from error
    assert returned, "no call reached the kernel"
    assert_ops_work(device)


class Wrapper(torch.Tensor):
    """Has no memory, though its offset gives it an address."""

    @staticmethod
    def __new__(cls, x):
        return cls._make_wrapper_subclass(
            cls, x.shape, x.stride(), storage_offset=64, dtype=x.dtype, device=x.device
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def nested(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor(list(x))


WITHOUT_MEMORY = {
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "nested": nested,
    "fake": lambda x: FakeTensorMode().from_tensor(shifted(x, x.device)),
    "wrapper": Wrapper,
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "zeros": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "freed": freed,
    "batched": lambda x: torch._C._functorch._add_batch_dim(x[None], 0, 1),
    "functional": torch._to_functional_tensor,
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
@pytest.mark.parametrize("place", [0, 1], ids=["input", "output"])
def test_tensors_without_ordinary_memory_are_refused(kind, place, device):
    tensors = [torch.randn(5, 6, device=device) for _ in range(2)]
    ext.spline_prefilter(*tensors, 0, 3, 2, False)  # which takes any strides
    tensors[place] = WITHOUT_MEMORY[kind](tensors[place])
    with pytest.raises((TypeError, ValueError), match=r"dense tensor|no storage|resolve_neg"):
        ext.spline_prefilter(*tensors, 0, 3, 2, False)
    assert_ops_work(device)


def test_subclasses_with_memory_are_read(device):
    class Marked(torch.Tensor):
        pass

    x, rows = torch.randn(5, 4, device=device), torch.tensor([[4, 1]], device=device)
    for same in torch.nn.Parameter(x), x.as_subclass(Marked):
        assert torch.equal(ops.gather_rows(same, rows), x[rows])
