"""The parts of an exported graph, run eagerly, and the check of a file."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from toy_checkpoints import cloud, save_lively
from toy_configs import centerpoint, pointpillars, transfusion

from mmsparse import load_model
from mmsparse.config.schema import build_section
from mmsparse.export.check import check
from mmsparse.export.pillars import standard_pillars
from mmsparse.export.programs import Detection


@pytest.mark.parametrize("count", [0, 1, 3000])
def test_standard_pillars_equal_the_kernels(count):
    model = build_section("model", pointpillars(model__max_voxels=1).model).eval()
    points = torch.from_numpy(cloud(count))
    points[::3, :2] = (points[::3, :2] / 0.8).round() * 0.8  # on the borders of cells
    points[7::50, 1] = torch.nan
    got, want = standard_pillars(model, points), model.voxelize_points(points)
    used = got.num_points > 0
    assert (~used).sum() <= 1
    assert all(torch.equal(one[used], other) for one, other in zip(got[:3], want[:3], strict=True))


def eager_program(model):
    program = Detection(model)
    program.score_threshold.zero_()
    return program


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda found: found | {"scores": found["scores"] * 0.9}, "best score"),
        (lambda found: found | {"boxes": found["boxes"].roll(1, 1)}, "lacks"),
        (lambda found: found | {"labels": 2 - found["labels"]}, "lacks"),
        (lambda found: {key: torch.cat([rows, rows]) for key, rows in found.items()}, "it gives"),
    ],
)
def test_the_check_sees_faults_in_a_model_that_finds_nothing(tmp_path, fault, message):
    config = pointpillars(model__bbox_head__score_threshold=1)
    model = load_model(save_lively(config, tmp_path / "a.pth"), device="cpu").module
    program = eager_program(model)
    check(model, program)
    with pytest.raises(ValueError, match=message):
        check(model, lambda points: fault(program(points)))


def test_the_check_passes_an_untrained_model_whose_scores_all_tie():
    model = build_section("model", centerpoint().model).eval()
    check(model, eager_program(model))


def test_the_check_passes_another_choice_among_equal_peaks(tmp_path):
    model = load_model(save_lively(transfusion(), tmp_path / "a.pth"), device="cpu").module
    program = eager_program(model)

    def first_of_equals(scores, count, sorted):
        order = scores.argsort(dim=-1, descending=True, stable=True)
        return SimpleNamespace(indices=order[..., :count])

    def run(points):
        with mock.patch.object(torch.Tensor, "topk", first_of_equals):
            return program(points)

    check(model, run)
