"""Mutates the arguments of calls, for the fuzzers of `_ext` and of the ops for ONNX Runtime.

A call must return or be refused. Stray reads and writes show under tools/run_sanitized.sh and
compute-sanitizer.

MMSPARSE_FUZZ_SCALE  multiplies the number of calls
MMSPARSE_FUZZ_SEED   picks other calls
MMSPARSE_FUZZ_LOG    the file that names the running call, and so the one that killed a process;
                     by default last_call.txt in pytest's temporary folder
"""

import contextlib
import faulthandler
import math
import os
import random
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

SCALE = float(os.environ.get("MMSPARSE_FUZZ_SCALE", 1))
SEED = os.environ.get("MMSPARSE_FUZZ_SEED", "0")
HANG_SECONDS = 300  # for all the calls of one entry point
MOST_ELEMENTS = 1 << 18

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool, torch.complex64]
SIZES = [0, 0, 1, 1, 2, 3, 4, 7, 8, 16, 17, 31, 32, 33, 64, 65, 129, 257, 1025]
INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 5, 7, 8, 33, 2**16, 2**30, 2**31 - 1, 2**63 - 1]
REALS = [math.nan, math.inf, -math.inf, 0.0, -1.0, 0.5, 1e-40, 1e-300, 2.0**30, 2.0**31, -(2.0**31)]
REALS += [1e19, 3e38, -3e38, 1e300]
WORDS = ["", "sum", "mean", "max", "pad", "copy", "add", "multiply", "concatenate"]


def filled(x, shape):
    """The values of `x`, repeated or cut short."""
    count = math.prod(shape)
    if not x.numel() or not count:
        return x.new_zeros(shape)
    return x.flatten().repeat(-(-count // x.numel()))[:count].view(shape)


class Mutant:
    """The arguments of one call. Tensors are on the CPU until `arguments` lays them out."""

    def __init__(self, arguments, seed):
        self.leaves, self.structure = tree_flatten(arguments)
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.layouts, self.cut_list = {}, False
        # Most mutations keep the tensors consistent, to get past the checks and into the kernels.
        deep = [self.integers] * 3 + [self.reals, self.resize, self.resize, self.retype]
        shallow = [self.dtype, self.shape, self.absent, self.layout, self.scalar, self.scalar]
        self.applied = []
        for _ in range(self.pick([1, 1, 2, 3])):
            mutation = self.pick(deep * 2 + shallow + [self.hollow, self.shift, self.lists])
            self.applied.append(f"{mutation.__name__} {mutation()}")

    def places(self, wanted=lambda x: True):
        return [i for i, x in enumerate(self.leaves) if isinstance(x, torch.Tensor) and wanted(x)]

    def sizes(self):
        return sorted({size for i in self.places() for size in self.leaves[i].shape}) or [0]

    def change(self, function, wanted=lambda x: True):
        if places := self.places(wanted):
            place = self.pick(places)
            self.leaves[place] = function(self.leaves[place])
            return place

    def scattered(self, x, values):
        """`x`, with one, some or all of its elements drawn from a few of `values`."""
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        few = values[self.random.choices(range(len(values)), k=self.pick([1, 2, 8]))]
        where = torch.randperm(x.numel(), generator=generator)
        where = where[: self.pick([1, x.numel() // 4 + 1, x.numel()])]
        flat = x.flatten().clone()
        flat[where] = few[torch.randint(len(few), where.shape, generator=generator)].to(x.dtype)
        return flat.view(x.shape)

    def integers(self):
        def mutate(x):
            limits = torch.iinfo(x.dtype)
            near = [size + step for size in self.sizes() for step in (-1, 0, 1)]
            far = [min(max(value, limits.min), limits.max) for value in INTEGERS]
            own = x.flatten()
            # The last keeps the upper half of an index's entries, so that lookups follow the lower.
            moved = own + self.pick([-1, 1, 1000, 2**30])
            pools = torch.tensor(near), torch.tensor(far), own
            return self.pick(
                [self.scattered(x, pool) for pool in pools]
                + [own.flip(0).view(x.shape), moved.view(x.shape)]
            )

        return self.change(mutate, lambda x: x.numel() and x.dtype in (torch.int32, torch.int64))

    def reals(self):
        values = torch.tensor(REALS, dtype=torch.float64)
        return self.change(
            lambda x: self.scattered(x, values), lambda x: x.numel() and x.is_floating_point()
        )

    def replace_sizes(self, sizes):
        shapes = {i: [sizes.get(n, n) for n in self.leaves[i].shape] for i in self.places()}
        fits = all(
            math.prod(shape) <= MOST_ELEMENTS and math.prod(max(n, 1) for n in shape) < 2**59
            for shape in shapes.values()
        )
        for i, shape in shapes.items() if fits else ():
            self.leaves[i] = filled(self.leaves[i], shape)
        return fits and sizes

    def resize(self):
        """Gives all axes of one length another."""
        return self.replace_sizes({self.pick(self.sizes()): self.pick(SIZES)})

    def hollow(self):
        """An empty tensor may have other axes of any length."""
        huge = self.pick([2**31 - 1, 2**31, 2**32, 2**40])
        for _ in range(8):
            sizes = {self.pick(self.sizes()): 0, self.pick(self.sizes()): huge}
            if self.replace_sizes(sizes):
                return sizes

    def retype(self):
        """Changes most floating tensors, since some must stay in the type of the sums."""
        dtype, share = self.pick(FLOATS), self.pick([0.6, 1, 1])
        for i in self.places(torch.is_floating_point):
            if self.random.random() < share:
                self.leaves[i] = self.leaves[i].to(dtype)
        return dtype

    def dtype(self):
        return self.change(lambda x: x.to(self.pick(DTYPES)), lambda x: not x.is_complex())

    def shape(self):
        def mutate(x):
            shape, axis = list(x.shape), self.random.randrange(max(x.dim(), 1))
            size = shape[axis] if shape else 1
            axes = [[], [size, 1], [1] * 11, [0], [1], [size + 1], [abs(size - 1)], [2 * size]]
            shape[axis : axis + 1] = self.pick(axes)
            return filled(x, self.pick([shape, shape, shape, shape[::-1], []]))

        return self.change(mutate, lambda x: max(x.shape, default=0) <= MOST_ELEMENTS)

    def absent(self):
        """None for a tensor, or a tensor for None."""
        place = self.random.randrange(len(self.leaves))
        others = [self.leaves[i] for i in self.places()] + [torch.tensor([3], dtype=torch.int32)]
        self.leaves[place] = self.pick(others) if self.leaves[place] is None else None
        return place

    def layout(self):
        place = self.random.randrange(len(self.leaves))
        self.layouts[place] = self.pick([strided, transposed, expanded, elsewhere])
        return place, self.layouts[place].__name__

    def shift(self):
        """Takes some tensors off the alignment of vectors."""
        places = [i for i in self.places() if self.random.random() < 0.5]
        self.layouts |= dict.fromkeys(places, shifted)
        return places

    def scalar(self):
        pools = {bool: [False, True], int: INTEGERS, float: REALS, str: WORDS}
        if places := [i for i, x in enumerate(self.leaves) if type(x) in pools]:
            place = self.pick(places)
            self.leaves[place] = self.pick(pools[type(self.leaves[place])])
            return place

    def lists(self):
        self.cut_list = True

    def arguments(self, device):
        """Each tensor gets memory of its own that ends where it does."""
        leaves = list(self.leaves)
        for i in self.places():
            leaves[i] = self.layouts.get(i, fresh)(leaves[i], device)
        arguments = list(tree_unflatten(leaves, self.structure))
        lists = [i for i, x in enumerate(arguments) if isinstance(x, list | tuple)]
        if self.cut_list and lists:
            place = self.pick(lists)
            arguments[place] = (list(arguments[place]) * 9)[: self.pick([0, 1, 2, 4, 9])]
        return arguments


def fresh(x, device):
    return x.to(device, copy=True)


def shifted(x, device):
    return x.new_empty(x.numel() + 1, device=device)[1:].view(x.shape).copy_(x)


def strided(x, device):
    return fresh(torch.stack([x, x], -1), device)[..., 1]


def transposed(x, device):
    axes = list(range(x.dim()))[::-1]
    return fresh(x.permute(axes).contiguous(), device).permute(axes)


def expanded(x, device):
    return fresh(x[:1].contiguous(), device).expand(x.shape) if x.dim() else fresh(x, device)


def elsewhere(x, device):
    return fresh(x, "meta" if device == "cpu" else "cpu")


def describe(arguments):
    def brief(x):
        return f"{x.dtype}{list(x.shape)}/{list(x.stride())}".removeprefix("torch.")

    return tree_map_only(torch.Tensor, brief, arguments)


@contextlib.contextmanager
def announcer(folder):
    """Leaves a call's description in a file, and ends the process if a call hangs."""
    default = folder / "last_call.txt"
    with Path(os.environ.get("MMSPARSE_FUZZ_LOG", default)).open("wb", buffering=0) as log:

        def write(text):
            log.seek(0)
            log.write(f"{text}\n".encode())
            log.truncate()

        faulthandler.dump_traceback_later(HANG_SECONDS * max(SCALE, 1), exit=True, file=log)
        yield write
        faulthandler.cancel_dump_traceback_later()
