import numpy as np
import pytest
import torch
from toy_configs import segmentor

from mmsparse import load_model
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.engine import Trainer, evaluate_checkpoint
from mmsparse.models import Batch, VoxelSegmentor
from mmsparse.models.voting import build_test_augmentation
from mmsparse.registry import MODELS
from mmsparse.structures import Field

COPIES = dict(scales=[0.5, 2], angles=[0, np.pi / 2], flips=["neither", "x"])
CLOUD = np.random.default_rng(0).uniform(-4, 4, (300, 4)).astype(np.float32)


def saved(folder, **overrides):
    config = segmentor(**({"model__test_augmentation": COPIES} | overrides))
    model = MODELS.build(config.model)
    model.decode_head.conv_seg.weight.data.normal_()
    save_checkpoint(
        folder / "model.pth", {"config": config.source, "state_dict": model.state_dict()}
    )
    return config, folder / "model.pth"


def test_each_copy_moves_the_points_and_their_directions():
    point = np.array([[1, 2, 3, 9, 1, 0, 0]], np.float32)
    copies = build_test_augmentation(COPIES).copies(point, Field("point", {(4, 5, 6): "direction"}))
    assert np.concatenate(list(copies))[4:].round(5).tolist() == [
        [2, 4, 6, 9, 1, 0, 0],
        [-2, 4, 6, 9, -1, 0, 0],
        [-4, 2, 6, 9, 0, 1, 0],
        [4, 2, 6, 9, 0, 1, 0],
    ]
    assert point.tolist() == [[1, 2, 3, 9, 1, 0, 0]]


@pytest.mark.parametrize("block_size", [None, 100])
@torch.no_grad()
def test_predict_sums_probabilities_only_on_request(tmp_path, device, block_size):
    _, path = saved(tmp_path, model__block_size=block_size, amp=False)
    plain, voting = (load_model(path, device=device, vote=vote) for vote in (False, True))

    def shares(points):
        return plain.module.point_logits(Batch.pack([{"points": points}])).softmax(1).cpu()

    votes = sum(map(shares, plain.module.test_augmentation.copies(CLOUD, Field("point"))))
    assert plain.predict(CLOUD).labels.tolist() == shares(CLOUD).argmax(1).tolist()
    assert voting.predict(CLOUD).labels.tolist() == votes.argmax(1).tolist()
    assert votes.argmax(1).tolist() != shares(CLOUD).argmax(1).tolist()


def test_normals_are_known_from_the_config(tmp_path):
    dataset = dict(type="FolderDataset", data_root="data", split="train", task="segmentation")
    dataset |= dict(classes="${classes}", fields=dict(intensity=1, nx=1, ny=1, nz=1))
    _, path = saved(tmp_path, train_dataset=dataset, model__in_channels=7)
    assert load_model(path, vote=True).module.voting.vector == {(4, 5, 6): "direction"}


def test_testing_votes_and_validation_does_not(tmp_path, monkeypatch):
    config, path = saved(tmp_path, val_dataset__length=1)
    passes, forward = [], VoxelSegmentor.forward
    monkeypatch.setattr(VoxelSegmentor, "forward", lambda *a: passes.append(1) or forward(*a))
    Trainer(config, tmp_path).validate()
    assert len(passes) == 1
    evaluate_checkpoint(config, path)
    assert len(passes) == 1 + 8


def test_voting_needs_its_copies(tmp_path):
    with pytest.raises(ValueError, match=r"model\.test_augmentation"):
        load_model(saved(tmp_path, model__test_augmentation=None)[1], vote=True)


@pytest.mark.parametrize(
    "settings", [{"scales": [0]}, {"scales": 1}, {"angles": []}, {"flips": ["z"]}, {"turns": [1]}]
)
def test_settings_are_checked(settings):
    with pytest.raises(ValueError, match=f"test_augmentation: .*{next(iter(settings))}"):
        MODELS.build(segmentor(model__test_augmentation=settings).model)
