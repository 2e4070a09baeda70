import numpy as np
import pytest
from lidar_files import box_at

from mmsparse.evaluation import BoxAPMetric
from mmsparse.utils.boxes import bev_iou

CLASSES = ["crate", "forklift"]


def frame(boxes, labels=None, scores=None):
    labels = [0] * len(boxes) if labels is None else labels
    return dict(id="7", boxes=boxes, labels=labels, scores=scores or [0.5] * len(boxes))


def evaluate(samples, predictions, **settings):
    metric = BoxAPMetric(CLASSES, **settings)
    metric.process(samples, predictions)
    return metric.evaluate(len(samples))


def test_the_labels_get_full_marks_and_absent_classes_none():
    samples = [frame([box_at(5, 5, 1)]), frame([])]
    keys = ["crate/bev_AP", "crate/3d_AP", "mean/bev_AP", "mean/3d_AP"]
    assert evaluate(samples, samples) == dict.fromkeys(keys, 100)
    assert evaluate(samples, [frame([]), frame([])]) == dict.fromkeys(keys, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_detection_on_an_empty_frame_is_false_wherever_it_comes(order):
    hit = frame([box_at(5, 5)])
    assert evaluate([hit, frame([])][::order], [hit, hit])["mean/3d_AP"] == 50


def test_thresholds_and_height():
    truth = frame([box_at(0, 0), box_at(10, 0)], [0, 1])
    boxes = np.array([box_at(1, 0), box_at(11, 0)])  # BEV IoU 0.6
    boxes[:, 2] += 0.3  # 3D IoU 0.43
    scores = evaluate([truth], [frame(boxes, [0, 1])], iou_threshold=dict(forklift=0.65, crate=0.5))
    assert [scores[key] for key in ("crate/bev_AP", "forklift/bev_AP", "crate/3d_AP")] == [
        100,
        0,
        0,
    ]


def test_crowded_frames_equal_a_plain_loop():
    rng = np.random.default_rng(0)

    def crowd():
        boxes = np.array([box_at(*rng.normal(0, [1, 0.4, 0.2])) for _ in range(rng.integers(1, 9))])
        return frame(boxes, rng.integers(2, size=len(boxes)), list(rng.random(len(boxes))))

    samples, predictions = [crowd() for _ in range(20)], [crowd() for _ in range(20)]
    outcomes = []
    for truth, found in zip(samples, predictions, strict=True):
        iou = bev_iou(found["boxes"], truth["boxes"]) * (truth["labels"] == 1)
        for index in np.argsort(found["scores"])[::-1]:
            if found["labels"][index] == 1:
                outcomes.append((found["scores"][index], iou[index].max() > 0.5))
                if outcomes[-1][1]:
                    iou[:, iou[index].argmax()] = 0
    right = np.array([hit for _, hit in sorted(outcomes, reverse=True)])
    precision = right.cumsum() / np.arange(1, len(right) + 1)
    total = sum(sample["labels"].sum() for sample in samples)
    expected = 100 * sum(precision[i:].max() for i in np.flatnonzero(right)) / total
    assert 5 < expected < 95
    assert evaluate(samples, predictions)["forklift/bev_AP"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        (frame([box_at(0, 0)], [2]), "sample 7 run from 2 to 2, but BoxAPMetric has 2 classes"),
        (frame([box_at(0, 0)], [0.5]), "not integers"),
        (frame([box_at(0, 0)[:5]]), r"are \(1, 5\), not \(1, 7\)"),
        (frame([box_at(np.nan, 0)]), "sample 7 are not finite"),
        (frame([box_at(0, 0)], scores=[1, 2]), "must be 1 finite numbers"),
        (dict(labels=[0]), "needs 'boxes'"),
    ],
)
def test_bad_predictions_are_named(prediction, message):
    with pytest.raises(ValueError, match=message):
        evaluate([frame([])], [prediction])


def test_wrong_use():
    with pytest.raises(ValueError, match="for forklift"):
        BoxAPMetric(CLASSES, dict(crate=0.5))
    with pytest.raises(ValueError, match="from 0 to 1, not 50"):
        BoxAPMetric(CLASSES, 50)
    with pytest.raises(ValueError, match="0 predictions for 1 samples"):
        evaluate([frame([])], [])
    with pytest.raises(ValueError, match="none of the 1 frames has a true box"):
        evaluate([frame([])], [frame([])])
