"""`predict` on LAS tiles: in windows, among their neighbours, resumed and shared out."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import torch
from disk import full_disk
from processes import environment

import mmsparse
from mmsparse.__main__ import main
from mmsparse.checkpoints.files import load_checkpoint, save_checkpoint
from mmsparse.config.schema import build_section
from mmsparse.datasets.input_spread import FACTOR, InputSpread, point_spacing
from mmsparse.inference import binned_tiles, bins, tiles
from mmsparse.inference.jobs import share_out
from mmsparse.inference.sites import find_neighbours
from mmsparse.io import PointCloud, las, limits, read_class_names, read_points
from mmsparse.io.prediction_record import PREDICTIONS_RECORD

EXTRA = "--confidence", "--height-above-ground"
CORNER = np.array([-30, 6_600_000, 100])  # x changes sign
METRES, FEET = "EPSG:2154", "EPSG:2992"


def save_model(path, seed=0, values=(2, 6, 9), **dataset):
    """Untrained, but its labels depend on the terrain and on the points around."""
    stages = dict(
        encoder_channels=[8], decoder_channels=[8], encoder_blocks=[1], decoder_blocks=[1]
    )
    model = dict(
        type="VoxelSegmentor",
        classes=["a", "b", "c"],
        voxel_size=[1, 1, 1],
        in_channels=4,
        aligned=True,
        point_branch=dict(type="PointBranch", channels=8, out_channels=8),
        backbone=dict(stages, type="MinkUNet", stem_channels=8),
    )
    dataset = (
        dict(type="FolderDataset", data_root="none", split="train", classes=model["classes"])
        | dict(task="segmentation", label_values=dict(zip("abc", values, strict=True)))
        | dict(fields=dict(intensity=20), label_field="classification", unit=1.0, terrain=True)
        | dict(block_size=4.0, block_overlap=2.0)
        | dataset
    )
    torch.manual_seed(seed)
    weights = build_section("model", model).state_dict()
    weights |= {key: torch.randn_like(one) / 4 for key, one in weights.items() if one.ndim > 1}
    save_checkpoint(
        path, {"config": dict(model=model, train_dataset=dataset), "state_dict": weights}
    )
    return path


def site(count=2500, sides=(70, 30)):
    """(N, 4) x, y, z and intensity in no order: a slope with a hall and trees."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, sides, (count, 2)).T
    z = (
        0.1 * x
        + 6 * ((abs(x - 35) < 14) & (y > 8))
        + rng.choice([0, 0, 0, 9], count) * rng.random(count)
    )
    return np.column_stack(
        [(np.column_stack([x, y, z]) + CORNER).round(2), rng.integers(0, 99, count)]
    )


def save_tile(path, points, crs=METRES, classes=1, withheld=False):
    header = laspy.LasHeader(point_format=6)
    header.offsets = points[:1, :3].sum(0).round()
    if crs:
        header.add_crs(pyproj.CRS(crs))
    tile = laspy.LasData(header)
    tile.xyz, tile.intensity = points[:, :3], points[:, 3]
    tile.classification = np.broadcast_to(classes, len(points))
    tile.withheld = np.broadcast_to(withheld, len(points))
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    tile.write(str(path), laz_backend=laspy.LazBackend.Lazrs)
    return Path(path)


def save_row(points, names=("in/a.las", "in/b.laz", "in/c.las")):
    """The site, cut along x."""
    parts = np.digitize(points[:, 0], [-7.3, 16.6])
    return [save_tile(name, points[parts == index]) for index, name in enumerate(names)]


def predict(*arguments):
    return main(["predict", "--pictures=0", "--device=cpu", *map(str, arguments)])


def joined(paths):
    clouds = list(map(read_points, paths))
    fields = {key: np.concatenate([c.fields[key] for c in clouds]) for key in clouds[0].fields}
    xyz = np.concatenate([cloud.xyz for cloud in clouds])
    return PointCloud(xyz, fields, np.ones(len(xyz), bool), clouds[0].units)


def assert_labelled_as_one(model, sources):
    whole = mmsparse.load_model(model, device="cpu").predict(joined(sources))
    fields = joined(Path("predictions", source.name) for source in sources).fields
    assert len(set(whole.values)) > 1
    np.testing.assert_allclose(fields["height_above_ground"], whole.heights, atol=1e-4)
    np.testing.assert_allclose(fields["confidence"], whole.confidence, atol=1e-4)
    np.testing.assert_array_equal(fields["classification"], whole.values)


def written(capsys):
    """The names of the clouds that the commands since the last call have reported."""
    names = (Path(line.split(": ")[0]) for line in capsys.readouterr().out.splitlines())
    return sorted(name.name for name in names if las.is_las(name))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(las, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(bins, "_IN_MEMORY", 2000)
    monkeypatch.setattr(binned_tiles, "PART_POINTS", 400)
    monkeypatch.setattr(tiles, "WINDOW_POINTS", 1000)
    monkeypatch.setattr(tiles, "SAMPLE_POINTS", 300)


def with_a_patch_of_noise():
    """The site's points, then a mirror image 15 m below a part of it. And which are those."""
    points = site()
    patch = points[((points[:, :2] - CORNER[:2]) < [15, 12]).all(1)] - [0, 0, 15, 0]
    return np.r_[points, patch], np.arange(len(points) + len(patch)) >= len(points)


@pytest.mark.parametrize(
    ("mark", "settings", "left_out"),
    [
        ("withheld", dict(skip_noise=True), True),
        ("classes", dict(skip_noise=True), True),
        ("classes", dict(skip_noise=True, values=(2, 6, 7)), False),  # there it is a label
        ("withheld", {}, False),  # as models predicted before there was the key
    ],
)
def test_marked_noise_does_not_sink_the_ground(small_pieces, mark, settings, left_out):
    points, noise = with_a_patch_of_noise()
    path = save_model(Path("model.pth"), **settings)
    source = save_tile("a.las", points, **{mark: noise * (7 if mark == "classes" else 1)})
    assert predict(path, source, *EXTRA) == 0
    got = read_points("predictions/a.las").fields["height_above_ground"]
    model = mmsparse.load_model(path, device="cpu")
    np.testing.assert_allclose(got, model.predict(source).heights, atol=1e-4)
    error = np.abs(got[~noise] - model.predict(points[~noise]).heights).max()
    assert error < 1e-3 if left_out else error > 10


def test_a_tile_of_nothing_but_noise_is_labelled():
    source = save_tile("a.las", site(50), classes=7)
    assert predict(save_model(Path("model.pth"), skip_noise=True), source, *EXTRA) == 0
    assert not read_points("predictions/a.las").fields["height_above_ground"].any()


def test_training_and_scoring_leave_out_withheld_points_and_read_no_label():
    points, noise = with_a_patch_of_noise()
    section = load_checkpoint(save_model(Path("model.pth"), skip_noise=True, block_size=99.0))
    section = section["config"]["train_dataset"] | dict(split="all")

    def heights(name, **marks):
        save_tile(f"{name}/a.las", points, **marks)
        return build_section("val_dataset", section | dict(data_root=name)).load(0)["points"][:, 2]

    plain = heights("plain", classes=2)
    np.testing.assert_array_equal(heights("classed", classes=np.where(noise, 7, 2)), plain)
    assert (heights("withheld", classes=2, withheld=noise) < -5).sum() == noise.sum()
    assert plain.min() > -5


def test_a_tile_past_the_limit_gets_in_windows_what_it_would_whole(
    model, small_pieces, monkeypatch, capsys
):
    source = save_tile("a.laz", site() / [0.3048, 0.3048, 0.3048, 1], FEET)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_POINTS", 2000)
        assert predict(model, source, *EXTRA) == 0
    assert_labelled_as_one(model, [source])
    before, after = read_points(source), read_points("predictions/a.laz")
    assert f"{np.sum(after.fields['classification'] == 6):,} b" in capsys.readouterr().out
    del before.fields["classification"]
    np.testing.assert_equal({key: after.fields[key] for key in before.fields}, before.fields)
    assert sorted(os.listdir("predictions")) == [PREDICTIONS_RECORD, "_classes.json", "a.laz"]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_site_cut_into_files_gets_the_labels_of_the_whole(model, request, one_by_one):
    if one_by_one:
        request.getfixturevalue("small_pieces")
    sources = [*save_row(site()), save_tile("in/empty.las", site(0))]
    assert predict(model, "in", *EXTRA) == 0
    assert_labelled_as_one(model, sources)
    assert predict(model, sources[1], *EXTRA, "-o", "alone") == 0
    alone, among = (read_points(f"{name}/b.laz").fields for name in ("alone", "predictions"))
    assert np.abs(alone["confidence"] - among["confidence"]).max() > 0.01


def test_which_tiles_see_each_other():
    def seen(*paths):
        found = find_neighbours(paths, lambda units: 10 / units[0])
        return {str(path): sorted(other.stem for other in found[path]) for path in paths}

    a, b, c = save_row(site(600), ["in/a.las", "in/b.las", "more/c.las"])
    assert seen(a, b, c) == {"in/a.las": ["b"], "in/b.las": ["a", "c"], "more/c.las": ["b"]}
    later = save_row(site(600), ["later/d.las", "later/e.las", "later/f.las"])
    with pytest.warns(UserWarning, match="4 tiles overlap another"):
        assert [*seen(a, b, *later).values()] == [["b"], ["a"], ["e"], ["d", "f"], ["e"]]
    copy = later[0].with_name("copy.las")
    copy.write_bytes(later[0].read_bytes())
    with pytest.warns(UserWarning, match="later/d.las, later/copy.las"):
        assert [*seen(*later, copy).values()] == [[], ["f"], ["e"], []]
    for crs in ("EPSG:32631", f"{METRES}+6360"):
        other = save_tile("in/other.las", site(600)[site(600)[:, 0] > 17], crs)
        with pytest.warns(UserWarning, match="2 different coordinate systems"):
            assert [*seen(a, b, other).values()] == [["b"], ["a"], []]


@pytest.mark.parametrize("fault", ["bounds", "points"])
def test_a_faulty_tile_is_named_and_the_others_do_without_it(model, capsys, fault):
    a, b, c = save_row(site(900), ["in/a.las", "in/b.las", "in/c.laz"])
    data = bytearray(c.read_bytes())
    if fault == "bounds":
        data[179:187] = np.float64(20).tobytes()  # the highest x
    c.write_bytes(data if fault == "bounds" else data[:-200])
    with pytest.warns(UserWarning, match=r"c\.laz: (its points lie outside|truncated)"):
        assert predict(model, "in", *EXTRA) == (fault == "points")
    assert_labelled_as_one(model, [a, b])
    if fault == "bounds":
        assert_labelled_as_one(model, [c])
    else:
        assert "error: in/c.laz: truncated" in capsys.readouterr().err


def test_too_dense_a_tile_and_a_full_disk_are_named(model, small_pieces, monkeypatch, capsys):
    source = save_tile("a.las", site(900))
    with full_disk(5000):
        assert predict(model, source) == 1
    assert "error: predictions: File too large" in capsys.readouterr().err
    monkeypatch.setattr(binned_tiles, "MAX_POINTS", 300)
    assert predict(model, source) == 1 and "the limit is 300. Thin" in capsys.readouterr().err
    assert os.listdir("predictions") == []


def test_units_are_checked_where_the_points_are_as_dense_as_they_lie(
    model, small_pieces, monkeypatch, capsys
):
    monkeypatch.setattr(tiles, "WINDOW_POINTS", 9000)
    spread = InputSpread([0.7 / FACTOR] * 3, [[5, 5, 5]])
    save_checkpoint("m.pth", load_checkpoint(model) | {"input_spread": asdict(spread)})
    points = site(4000, (32, 32))
    assert point_spacing(points[:400, :3]) > 0.7 > point_spacing(points[:, :3])
    assert predict("m.pth", save_tile("cm.las", points * [100, 100, 100, 1], crs=None)) == 1
    assert "cm.las: its points lie about" in capsys.readouterr().err
    assert predict("m.pth", "cm.las", "--divide=xyz=100") == 0


def test_chosen_classes_stay_and_labels_go_to_another_field(model):
    classes = np.arange(400) % 20
    source = save_tile("a.las", site(400, (20, 20)), classes=classes)
    found = mmsparse.load_model(model, device="cpu").predict(source).values
    assert predict(model, source, "--keep", "11,17", "--keep=3", "--pictures=1") == 0
    stays = np.isin(classes, [3, 7, 11, 17, 18])
    fields = read_points("predictions/a.las").fields
    np.testing.assert_array_equal(fields["classification"], np.where(stays, classes, found))
    assert Path("predictions/a.png").read_bytes().startswith(b"\x89PNG")

    cloud = read_points(source)
    np.savez("b.npz", xyz=cloud.xyz, intensity=cloud.fields["intensity"], classification=classes)
    assert predict(model, source, "b.npz", "--field=Guess", "--keep=11", *EXTRA) == 0
    first, second = (read_points(f"predictions/{name}").fields for name in ("a.las", "b.npz"))
    np.testing.assert_array_equal(first["classification"], classes)
    np.testing.assert_array_equal(first["guess"], np.where(classes == 11, classes, found))
    for name in ("classification", "guess", "confidence", "height_above_ground"):
        np.testing.assert_allclose(second[name], first[name], atol=1e-4)


def test_labels_that_are_names_are_streamed_too(small_pieces):
    model, source = save_model("named.pth", values="xyz"), save_tile("a.las", site(700, (20, 20)))
    assert predict(model, source) == 0
    found = mmsparse.load_model(model, device="cpu").predict(source)
    assert Path("predictions/a.labels").read_text().split() == found.values.tolist()


@pytest.mark.parametrize(
    ("settings", "arguments", "problem"),
    [
        ({}, ["b.npy", "--confidence"], "b.npy: a plain array has no named fields"),
        ({}, ["b.bin", "--keep=7"], "b.bin: a .label file has no named fields"),
        ({}, ["--field=z"], "'z' cannot name a field"),
        ({}, ["--field=confidence", "--confidence"], "must be different fields"),
        ({}, ["--format=labelcloud", "--confidence"], "not for boxes or a --format"),
        ({"terrain": False}, EXTRA, "gives no height above ground"),
        ({"values": "xyz"}, ["--field=guess"], "labels are names"),
    ],
)
def test_options_that_cannot_be_met_stop_all_work(capsys, settings, arguments, problem):
    np.save("b.npy", site(9))
    site(9).astype("f4").tofile("b.bin")
    assert predict(save_model("m.pth", **settings), save_tile("a.las", site(9)), *arguments) == 1
    assert problem in capsys.readouterr().err and not Path("predictions").exists()


def test_only_what_has_changed_is_done_again(model, capsys):
    def done(*options, model=model):
        assert predict(model, "in", *options) == 0
        return written(capsys)

    near = site(60, (9, 9))
    for name, x in (("a", 0), ("b", 10), ("far", 900)):
        save_tile(f"in/{name}.las", np.add(near, [x, 0, 0, 0]))
    everything = ["a.las", "b.las", "far.las"]
    assert done() == everything and done() == []
    os.remove("predictions/b.las"), os.remove("predictions/_classes.json")
    assert done() == ["b.las"] and read_class_names("predictions/b.las")[6] == "b"
    save_tile("in/a.las", near[::-1])
    assert done() == ["a.las", "b.las"]
    assert done("--redo") == done("--keep=1") == everything
    assert done("--keep=1", model=save_model("other.pth", seed=1)) == everything

    record = Path("predictions", PREDICTIONS_RECORD)
    entries = [json.loads(line) for line in record.read_text().splitlines()]
    old = ("version", "cloud", "file", "size", "time", "sha256")
    record.write_text("".join(json.dumps({key: e[key] for key in old}) + "\n" for e in entries))
    assert done("--keep=1", model="other.pth") == everything
    with open("predictions/far.las", "ab") as file:
        file.write(b"edited")
    assert predict("other.pth", "in", "--keep=1") == 1
    assert "far.las is there, and is not an unedited prediction" in capsys.readouterr().err


@pytest.mark.parametrize("renamed", [False, True])
def test_a_job_that_stops_as_a_file_appears_goes_on(model, monkeypatch, capsys, renamed):
    def replace(partial, path, replace=os.replace):
        if path.name != "b.laz" or renamed:
            replace(partial, path)
        if path.name == "b.laz":
            raise KeyboardInterrupt

    sources = save_row(site(300))
    assert predict(model, "in") == 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert predict(model, "in", *EXTRA) == 130
    left_by_a_kill = Path("predictions/.c.las.0123abcd.partial")
    left_by_a_kill.touch(), capsys.readouterr()
    assert predict(model, "in", *EXTRA) == 0 and not left_by_a_kill.exists()
    assert written(capsys) == (["c.las"] if renamed else ["b.laz", "c.las"])
    assert_labelled_as_one(model, sources)


def test_shares_are_even_in_bytes():
    paths = [Path(f"{index}.las") for index in range(7)]
    for path, size in zip(paths, [900, 300, 300, 300, 450, 450, 0], strict=True):
        path.write_bytes(bytes(size))
    assert share_out(paths, 3) == [paths[:1], paths[1:4], paths[4:]]
    assert share_out([], 2) == [[], []]


def test_two_processes_share_a_site(model, capsys):
    sources = save_row(site(900), ["in/a.las", "in/b.las", "in/c.las"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    group = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "mmsparse", "predict", model, "in", "--pictures=0", *EXTRA]
    processes = [
        subprocess.Popen(
            [*command, "--device=cpu"], env=environment(**group, RANK=rank), stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        counts = [process.communicate(timeout=600)[0].count(b".las: ") for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0] and sorted(counts) == [1, 2]
    assert_labelled_as_one(model, sources)
    assert predict(model, "in", *EXTRA) == 0 and "3 of 3 clouds are done" in capsys.readouterr().out
