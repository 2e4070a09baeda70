import pytest
import torch
from comparisons import TOLERANCE, assert_same_function, doubles
from sparse_cases import random_coords

from mmsparse.compat.spconv import ConvAlgo, functional, ops


def by_the_pairs(features, filters, pairs, counts, rows):
    """The definition, in the 1.x layouts."""
    out = features.new_zeros(rows, filters.shape[-1])
    for matrix, (inputs, outputs), count in zip(filters.flatten(0, -3), pairs, counts, strict=True):
        out = out.index_add(0, outputs[:count], features[inputs[:count]] @ matrix)
    return out


def leaves(device, rows, *kernel, dtype=torch.float32):
    shapes = (rows, 8), (*kernel, 8, 16)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def built_pairs(device, **options):
    indices = random_coords((7, 8), 2, 50, device)
    outputs, pairs, counts = ops.get_indice_pairs(indices, 2, [7, 8], **options)
    return pairs, counts, len(outputs)


def check(function, inputs, pairs, reference_pairs=None, tolerance=1e-5):
    wide = doubles(inputs)
    want = by_the_pairs(*wide, *(reference_pairs or pairs))
    assert_same_function(function(*inputs, *pairs), inputs, want, wide, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_pairs_that_repeat_rows(device, dtype):
    pairs = torch.randint(0, 6, (4, 2, 20), dtype=torch.int32).to(device)
    given = pairs, torch.tensor([20, 0, 7, 13], dtype=torch.int32, device=device), 9
    inputs = leaves(device, 6, 2, 2, dtype=dtype)
    check(functional.indice_conv, inputs, given, tolerance=TOLERANCE[dtype])
    swapped = pairs.flip(1), *given[1:]
    check(functional.indice_inverse_conv, inputs, given, swapped, TOLERANCE[dtype])


def test_max_pooling_on_pairs_of_one_offset(device):
    features = torch.tensor([[-3.0], [-1.0], [-1.0], [5.0]], device=device, requires_grad=True)
    pairs = torch.tensor([[[0, 1, 2, 3]], [[0, 0, 0, 2]]], dtype=torch.int32, device=device)
    out = functional.indice_maxpool(features, pairs, torch.tensor([4]), 3)
    out.sum().backward()
    assert out[:, 0].tolist() == [-1, 0, 5] and features.grad[:, 0].tolist() == [0, 1, 1, 1]


def test_edited_pairs_are_read_again(device):
    pairs, inputs = built_pairs(device, stride=2), leaves(device, 50, 3, 3)
    check(functional.indice_conv, inputs, pairs)
    pairs[1][4] = 1
    check(functional.indice_conv, inputs, pairs)
    pairs[0][4, 0, 0] = (pairs[0][4, 0, 0] + 1) % 50
    check(functional.indice_conv, inputs, pairs)


def test_pairs_in_inference_mode(device):
    inputs = leaves(device, 50, 3, 3)
    with torch.inference_mode():
        pairs, counts, rows = built_pairs(device, subm=True)
        want = by_the_pairs(*inputs, pairs, counts, rows)
        for given in (pairs, pairs.clone()):
            got = functional.indice_subm_conv(*inputs, given, counts, rows)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_the_half_counted_submanifold_pairs_of_spconv_2(device):
    pairs, counts, rows = built_pairs(device, subm=True)
    half = counts.clone()
    half[4:] = 0

    def second_generation(features, filters, *pairs):
        weight = filters.movedim(-1, 0)
        return functional.indice_subm_conv(features, weight, *pairs, ConvAlgo.Native)

    given = pairs.transpose(0, 1), half, rows
    check(second_generation, leaves(device, 50, 3, 3), given, (pairs, counts, rows))


def test_no_rows(device):
    indices = torch.zeros(0, 3, dtype=torch.int32, device=device)
    outputs, pairs, counts = ops.get_indice_pairs(indices, 1, [7, 8])
    assert outputs.shape == (0, 3) and pairs.shape == (9, 2, 0)
    features, filters = leaves(device, 0, 3, 3)
    out = functional.indice_conv(features, filters, pairs.clone(), counts, 2)
    out.sum().backward()
    assert out.shape == (2, 16) and not out.any() and not filters.grad.any()


def test_bad_pairs_are_refused(device):
    (pairs, counts, rows), (features, filters) = built_pairs(device), leaves(device, 50, 3, 3)
    for problem, arguments in {
        "names input row": (features[:9], filters, pairs, counts, rows),
        "names output row": (features, filters, pairs, counts, 3),
        "indice_pair_num must be 0 to 50": (features, filters, pairs, counts + 50, rows),
        "indice_pairs must have shape": (features, filters, pairs[:5], counts, rows),
        "with 9 kernel offsets": (features, filters[:2], pairs, counts, rows),
    }.items():
        with pytest.raises(ValueError, match=problem):
            functional.indice_conv(*arguments)


def test_autocast_computes_in_sixteen_bits(device):
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    pairs, inputs = built_pairs(device, stride=2), leaves(device, 50, 3, 3)

    def under_autocast(*arguments):
        with torch.autocast(device, dtype):
            out = functional.indice_conv(*arguments)
        assert out.dtype == dtype
        return out

    check(under_autocast, inputs, pairs, tolerance=TOLERANCE[dtype])


def test_max_pooling_under_cuda_autocast(gpu):
    pairs, (features, _) = built_pairs(gpu, stride=2), leaves(gpu, 50)
    with torch.autocast("cuda", torch.float16):
        out = functional.indice_maxpool(features, *pairs)
    want = functional.indice_maxpool(features.half(), *pairs)
    assert out.dtype == torch.float16
    assert_same_function(out, [features], want, [features], 1e-3)
