import pytest

from mmsparse.evaluation import SegmentationMetric, base


def evaluate(*scans, size=None):
    metric = SegmentationMetric(["road", "car", "pole", "sign"])
    for truth, predicted in scans:
        metric.process([dict(id="a", point_labels=truth)], [dict(labels=predicted)])
    return metric.evaluate(size or len(scans))


def test_scores_pool_all_labelled_points(monkeypatch):
    logged = []
    monkeypatch.setattr(base, "print_log", lambda text, logger: logged.append(text))
    scores = evaluate(([0, 0, 0, 1, -1], [0, 0, 1, 1, 3]), ([1, 1, 0], [1, 2, -1]), ([], []))
    expected = {"road/IoU": 50, "car/IoU": 50, "pole/IoU": 0, "mIoU": 100 / 3, "accuracy": 400 / 7}
    expected |= {"road/precision": 100, "car/precision": 200 / 3, "pole/precision": 0}
    assert scores == pytest.approx(expected | {"road/recall": 50, "car/recall": 200 / 3})
    assert logged[0].splitlines()[1:] == [
        "                     points    IoU  precision  recall",
        "road                      4  50.00     100.00   50.00",
        "car                       3  50.00      66.67   66.67",
        "pole                      0   0.00       0.00       -",
        "sign                      0      -          -       -",
        "mIoU                         33.33",
        "accuracy                     57.14",
        "mIoU of always road          28.57",
    ]


def details_of(monkeypatch, classes, samples):
    logged = []
    monkeypatch.setattr(base, "print_log", lambda text, logger: logged.append(text))
    metric = SegmentationMetric(classes)
    for name, (truth, predicted) in samples.items():
        metric.process([dict(id=name, point_labels=truth)], [dict(labels=predicted)])
    return metric.report_details(metric.results), logged


def test_the_confusion_matrix_and_the_scores_of_files_whose_blocks_are_apart(monkeypatch):
    samples = {
        "a.laz block 0": ([0, 0, 1], [0, 0, 1]),
        "empty.laz": ([-1], [0]),
        "city block 7.laz block 0": ([1, 1], [0, -1]),
        "a.laz block 12": ([0, -1], [1, 1]),
    }
    details, logged = details_of(monkeypatch, ["road", "car"], samples)
    assert details["confusion"] == {
        "road": {"road": 2, "car": 1, "(no class)": 0},
        "car": {"road": 1, "car": 1, "(no class)": 1},
    }
    assert details["files"]["a.laz"]["road/IoU"] == pytest.approx(200 / 3)
    assert logged[1].splitlines()[1:] == [
        "                  points   mIoU  accuracy  road/IoU  car/IoU",
        "city block 7.laz       2   0.00      0.00      0.00     0.00",
        "a.laz                  4  58.33     75.00     66.67    50.00",
        "empty.laz              0      -         -         -        -",
    ]


def test_large_tables_are_kept_whole_and_logged_in_part(monkeypatch):
    classes = [f"a class called {index}" for index in range(40)]
    samples = {f"scan {index}": ([index], [index]) for index in range(40)}
    details, logged = details_of(monkeypatch, classes, samples)
    assert len(details["files"]) == len(details["confusion"][classes[-1]]) == 40
    for text in logged:
        assert max(map(len, text.splitlines())) <= base.LINE_WIDTH and "metrics.json" in text
        assert classes[20] in text and classes[30] not in text


def test_samples_that_pad_a_rank_are_not_counted():
    assert evaluate(([0], [0]), ([0], [1]), size=1)["accuracy"] == 100


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (([0, 1], [0]), "1 labels for the 2 points of sample a"),
        (([0], [4]), "has 4 classes"),
        (([-1], [0]), "none of the 1 frames has a label"),
    ],
)
def test_bad_input_is_named(scan, message):
    with pytest.raises(ValueError, match=message):
        evaluate(scan)


def test_a_note_is_in_the_heading(monkeypatch):
    logged = []
    monkeypatch.setattr("mmsparse.evaluation.base.print_log", lambda text, _: logged.append(text))
    metric = SegmentationMetric(["a"])
    for metric.note in ("", "trained on"):
        metric.process([{"point_labels": [0]}], [{"labels": [0]}])
        metric.evaluate(1)
    headings = [text.splitlines()[0] for text in logged]
    assert headings == ["Scores of 1 frame, in %", "Scores of 1 frame, in % (trained on)"]


def test_the_heading_counts_blocks_and_their_files(monkeypatch):
    logged = []
    monkeypatch.setattr("mmsparse.evaluation.base.print_log", lambda text, _: logged.append(text))
    metric = SegmentationMetric(["a"])
    for name in ("a.laz block 0", "a.laz block 7", "b.laz block 0"):
        metric.process([{"id": name, "point_labels": [0]}], [{"labels": [0]}])
    metric.evaluate(3)
    assert logged[0].startswith("Scores of 3 blocks of 2 files, in %\n")
