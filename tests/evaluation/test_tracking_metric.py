import numpy as np
import pytest
from trackeval.metrics import CLEAR, HOTA

from mmsparse.__main__ import main
from mmsparse.evaluation import evaluate_tracks
from mmsparse.evaluation.tracking import iou_table
from mmsparse.io import Boxes, write_boxes


def cars(places, ids, name="Car", scores=None):
    return Boxes([[x, 0, 0, 4, 2, 1, 0] for x in places], [name] * len(ids), scores, ids=ids)


def crowd(rng):
    """Boxes that overlap their neighbours, with gaps, empty frames and swapped ids."""
    labels, tracks, ids = [], [], np.arange(6)
    for _ in range(40):
        if rng.random() < 0.2:
            ids = rng.permutation(9)[:6]
        true, found = (rng.random(6) < rng.choice([0, 0.8], p=[0.1, 0.9]) for _ in range(2))
        labels.append(cars(np.arange(6) * 2.5, np.arange(6))[true])
        tracks.append(cars(np.arange(6) * 2.5 + rng.normal(size=6), ids)[found])
    return labels, tracks


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_trackevals(seed):
    rng = np.random.default_rng(seed)
    recordings = [crowd(rng), crowd(rng)]
    data = [
        dict(
            gt_ids=[boxes.ids for boxes in labels],
            tracker_ids=[boxes.ids for boxes in tracks],
            similarity_scores=[
                iou_table(a.boxes, b.boxes) for a, b in zip(labels, tracks, strict=True)
            ],
            num_gt_dets=sum(map(len, labels)),
            num_tracker_dets=sum(map(len, tracks)),
            num_gt_ids=6,
            num_tracker_ids=9,
            num_timesteps=len(labels),
        )
        for labels, tracks in recordings
    ]
    hota, clear = (
        metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, data))))
        for metric in (HOTA(), CLEAR(dict(THRESHOLD=0.25, PRINT_CONFIG=False)))
    )
    expected = {key: 100 * hota[key].mean() for key in ("HOTA", "DetA", "AssA")}
    expected |= dict(MOTA=100 * clear["MOTA"], switches=clear["IDSW"])
    expected |= dict(missed=clear["CLR_FN"], false=clear["CLR_FP"])
    assert evaluate_tracks(recordings) == {"Car": pytest.approx(expected)}


def test_a_track_cut_in_two():
    labels = [cars([0], [3])] * 4
    scores = evaluate_tracks([(labels, [cars([0], [key]) for key in (7, 7, 8, 8)])])["Car"]
    expected = dict(HOTA=100 * 0.5**0.5, DetA=100, AssA=50, MOTA=75, switches=1, missed=0, false=0)
    assert scores == pytest.approx(expected)


def test_a_box_of_another_class_is_missed_and_false():
    scores = evaluate_tracks([([cars([0], [0])], [cars([0], [0], "Van")])])
    assert (scores["Car"]["missed"], scores["Van"]["false"], scores["Van"]["HOTA"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        ([cars([0], [-1])], "frame 0 of the tracks: box 1 has no track id"),
        ([cars([0, 9], [1, 1])], "two boxes of Car have the id 1"),
        ([], "1 frames of labels and 0 of tracks"),
    ],
)
def test_unfit_tracks_are_refused(tracks, message):
    with pytest.raises(ValueError, match=message):
        evaluate_tracks([([cars([0], [0])], tracks)])


@pytest.fixture(params=["with clouds", "alone"])
def folders(tmp_path, request):
    """Two drives whose labels share an id. One's track changes its id once, in frame 10."""
    for drive, ids in (("north", [0, 0, 1, 1]), ("south", [2, 2, 2, 2])):
        for frame, key in enumerate(ids, 8):
            site = tmp_path / "site" / drive
            write_boxes(site / f"labels/{frame}.json", cars([frame], [5], "car"))
            if request.param == "with clouds":
                np.save(site / f"{frame}.npy", np.ones((9, 3)))
            found = cars([frame, 50], [key, 9], scores=[0.9, 0.4])
            write_boxes(tmp_path / f"tracks/{drive}/{frame}.json", found)
    return [str(tmp_path / "site"), str(tmp_path / "tracks")]


def test_the_command_scores_each_folder_as_a_recording(folders, capsys):
    assert main(["score-tracks", *folders, "--min-score", "0.5"]) == 0
    counts, _, row = capsys.readouterr().out.splitlines()
    assert counts == "Labelled frames: 8. Recordings: 2"
    assert row.split() == ["car", "86.60", "100.00", "75.00", "87.50", "1", "0", "0"]


def test_the_command_names_what_is_missing(folders, tmp_path, capsys):
    write_boxes(tmp_path / "tracks/south/9.json", cars([0], [-1]))
    assert main(["score-tracks", *folders]) != 0
    assert "south/9.json: box 1 has no track id" in capsys.readouterr().err
    for drive in ("north", "south"):
        (tmp_path / f"tracks/{drive}/9.json").unlink()
    assert main(["score-tracks", *folders]) != 0
    assert "has no 9.json for" in capsys.readouterr().err


def test_plain_labels_must_say_what_z_is(tmp_path, capsys):
    write_boxes(tmp_path / "tracks/a.json", cars([0], [0]))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a.csv").write_text("track_id,class,x,y,z,l,w,h,yaw\n3,Car,0,0,0.5,4,2,1,0\n")
    command = ["score-tracks", str(tmp_path / "site"), str(tmp_path / "tracks")]
    assert main(command) != 0
    assert "state --box-z" in capsys.readouterr().err
    for spelling in ("centre", "center"):
        assert main([*command, "--box-z", spelling]) == 0
        assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["Car", "100.00"]
