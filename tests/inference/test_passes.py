"""`predict` on padded points and as a CUDA graph, beside a model's own `prepare` and `predict`."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from toy_checkpoints import POINT_BRANCH, cloud, save_lively
from toy_configs import centerpoint, detector, pointpillars, segmentor

from mmsparse.datasets.encoding import Encoding
from mmsparse.graphs.padded_call import HostCall
from mmsparse.graphs.parts import Parts
from mmsparse.inference import Predictor, load_model
from mmsparse.models import Batch

CONFIGS = {
    "second": detector,
    "pillars": pointpillars,
    "centerpoint": lambda: centerpoint(head=dict(velocity=True)),
    "minkunet": segmentor,
    "point_branch": lambda: segmentor(**POINT_BRANCH),
    "centred": lambda: segmentor(model__centred=True),
}
every_model = pytest.mark.parametrize("name", CONFIGS)
both_tasks = pytest.mark.parametrize("name", ["second", "minkunet"])


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    return {name: save_lively(make(), folder / f"{name}.pth") for name, make in CONFIGS.items()}


@pytest.fixture(autouse=True)
def exact_products():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def alone(model, points):
    with torch.no_grad():
        return model.predict(model.prepare(Batch.pack([{"points": points}])))[0]


def assert_same(got, want, tolerance=2e-3, share=0.98, relative_from=np.inf):
    """Near ties may fall either way, so a `share` of the boxes or labels must agree."""
    got, want = (one if isinstance(one, dict) else vars(one) for one in (got, want))
    if want.get("boxes") is None:
        assert got["labels"].shape == want["labels"].shape
        assert (got["labels"] == want["labels"]).sum() >= (1 + 9 * share) / 10 * len(got["labels"])
        return
    rows = [np.c_[one["boxes"][:, :6], one["scores"], one["labels"]] for one in (got, want)]
    scales = np.maximum(np.abs(rows[1]) / relative_from, 1)
    distances = (np.abs(rows[0][:, None] - rows[1]) / scales).max(2)
    for axis in (0, 1):
        nearest = distances.min(axis, initial=np.inf)
        assert (nearest < tolerance).sum() >= share * len(nearest)


def graphs_of(predictor):
    return list(predictor._passes._graphed._graphs.values())


@every_model
@pytest.mark.parametrize("counts", [[2000], [900, 1, 2500]])
def test_padded_clouds_give_what_each_gives_alone(checkpoints, device, name, counts):
    model = load_model(checkpoints[name], device=device).module
    clouds, several = [cloud(count) for count in counts], len(counts) > 1
    inputs = {"points": torch.from_numpy(np.concatenate(clouds))}
    if several:
        inputs["index"] = torch.arange(3).int().repeat_interleave(torch.tensor(counts))
    parts = Parts(inputs, {"points": np.nan, "index": 3}, with_maps=False)

    def work(padded):
        return model.predict_padded(padded["points"], padded.get("index"), 4 if several else 1)

    with torch.no_grad():
        call = HostCall(work, parts, 1.25, device=torch.device(device))
        call.run(work)
    got = model.unpadded(call.results(parts, call.read_rows(parts)), counts)
    assert len(got[0]["labels"]) and model.predicts_padded()
    for found, points in zip(got, clouds, strict=True):
        assert_same(found, alone(model, points), share=0.98 if name != "minkunet" else 1)


@every_model
def test_clouds_that_grow_shrink_and_come_in_lists(checkpoints, device, name):
    model = load_model(checkpoints[name], device=device, dtype="float32")
    clouds = [cloud(count) for count in (500, 20, 560, 4000, 1, 700, 3000, 900, 1000, 1100)]
    clouds[2] = clouds[2] * np.float32([2, 2, 2, 1])  # as many points, in more voxels
    want = [alone(model.module, points) for points in clouds]
    for got in ([model.predict(points) for points in clouds], model.predict(clouds)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    assert len(graphs_of(model)) == (0 if device == "cpu" else 3)  # for 1, 8 and 2 clouds
    assert model.predict([]) == []


@both_tasks
def test_any_array_is_encoded_alike_and_left_as_it_was(checkpoints, device, name):
    module = load_model(checkpoints[name], device=device).module
    model, points = Predictor(module, Encoding({"intensity": 256})), cloud(1500)
    points[:40, 3] = 0
    raw = points * [1, 1, 1, 256]
    raw[:20, 3], raw[20:40, 3] = np.nan, -np.inf
    raw = np.insert(
        raw, [0, 700, 1500], [[np.nan, 0, 0, 0], [0, np.inf, 0, 0], [0, 0, -np.inf, 1]], 0
    )
    want = alone(module, points)
    if name == "minkunet":
        want["labels"] = np.insert(want["labels"], [0, 700, 1500], -1)
    frozen = raw.astype("f4")
    frozen.flags.writeable = False
    for given in (raw, frozen, np.asfortranarray(raw, "f4"), raw.astype(">f4"), raw.tolist()):
        assert_same(model.predict(given), want, share=1)
    np.testing.assert_array_equal(frozen, raw.astype("f4"))
    for nothing in (raw[:0], raw[:1]):
        assert (model.predict(nothing).labels == -1).all()
        assert (model.predict([nothing, raw])[0].labels == -1).all()


def test_a_fault_names_its_cloud(checkpoints, device):
    model, wide = load_model(checkpoints["minkunet"], device=device), cloud(200)
    wide[0, 0] = 1e7
    with pytest.raises(ValueError, match=r"b spans \d+ voxels"):
        model.predict([cloud(300), wide], ["a", "b"])
    with pytest.raises(ValueError, match="the cloud at index 1 lies more than"):
        model.predict([cloud(300), cloud(300) + 1e6])
    with pytest.raises(ValueError, match="2 clouds and 1 names"):
        model.predict([wide, wide], ["a"])
    assert_same(model.predict(cloud(300)), alone(model.module, cloud(300)), share=0.8)


@both_tasks
def test_a_replay_follows_the_model_in_any_thread_and_copy(checkpoints, gpu, name):
    model = load_model(checkpoints[name], device=gpu, dtype="float32")
    clouds = [cloud(count) for count in range(1000, 3000, 125)]
    # The grown weights give sizes of up to 100 km, where float32 has no millimetres.
    for relative_from in (np.inf, 10):
        want = [alone(model.module, points) for points in clouds]
        with ThreadPoolExecutor(4) as pool:
            for pair in zip(pool.map(model.predict, clouds), want, strict=True):
                assert_same(*pair, relative_from=relative_from)
        assert_same(copy.deepcopy(model).predict(clouds[0]), want[0], relative_from=relative_from)
        with torch.no_grad():
            for weight in model.module.parameters():
                weight.mul_(1.1)
    assert graphs_of(model)


def test_an_interrupted_call_leaves_no_points_behind(checkpoints, gpu, monkeypatch):
    model = load_model(checkpoints["second"], device=gpu, dtype="float32")
    model.predict(cloud(3000))

    def interrupt(graph):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.cuda.CUDAGraph, "replay", interrupt)
        model.predict(cloud(3000))
    assert_same(model.predict(cloud(300)), alone(model.module, cloud(300)))


def test_what_a_graph_would_skip_is_run_eagerly(checkpoints, gpu, caplog):
    model, calls = load_model(checkpoints["minkunet"], device=gpu, dtype="float32"), []
    want = model.predict(cloud(500))
    hook = model.module.decode_head.register_forward_hook(lambda *_: calls.append(1))
    with caplog.at_level(logging.WARNING):
        assert_same(model.predict(cloud(500)), want)
    assert calls == [1] and "decode_head (LinearHead) has a hook" in caplog.text
    hook.remove()
    model.module.predict = lambda inputs: [{"labels": np.zeros(sum(inputs.sizes), int)}]
    assert want.labels.any() and not model.predict(cloud(500)).labels.any()


def test_a_backbone_that_reads_the_grid_gets_the_true_one(checkpoints, gpu):
    class ReadsGrid(torch.nn.Module):
        ignores_spare_rows = True

        def forward(self, x):
            return x.replace_features((x.features / x.spatial_shape[0]).repeat(1, 4))

    model = load_model(checkpoints["minkunet"], device=gpu, dtype="float32")
    model.module.backbone = ReadsGrid()
    assert_same(model.predict(cloud(500)), alone(model.module, cloud(500)), share=1)


@every_model
def test_an_overflow_in_any_layer_gives_float32s_result(checkpoints, gpu, name):
    narrow = load_model(checkpoints[name], device=gpu, dtype="float16")
    points, module = cloud(2000), narrow.module
    norms = [one for one in module.modules() if hasattr(one, "running_var")]
    for norm in norms:
        saved = copy.deepcopy(module.state_dict())
        with torch.no_grad():
            # Only the rarest values overflow, and the later layers' weights stay in range.
            norm.weight[: max(1, len(norm.weight) // 2)] *= 3e4
        want = alone(module, points)
        seen = []
        hook = norm.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out))
        alone(module, points)
        hook.remove()
        if seen and float(getattr(seen[0], "features", seen[0]).max()) > 7e4:
            assert_same(narrow.predict(points), want, share=0.9)
        module.load_state_dict(saved)


@pytest.mark.parametrize(
    ("amp", "extra", "want"),
    [
        ("float16", {}, torch.float16),
        ("bfloat16", {"random_state": {"cpu": 0, "cuda": 0}}, torch.bfloat16),
        ("float16", {"random_state": {"cpu": 0}}, torch.float32),
        ("float16", {"dtype": "float32"}, torch.float32),
        (False, {}, torch.float32),
    ],
)
def test_the_type_is_that_of_the_training(tmp_path, device, amp, extra, want):
    path = save_lively(detector(amp=amp), tmp_path / "a.pth")
    torch.save(torch.load(path) | extra, path)
    assert load_model(path, device=device).dtype is (torch.float32 if device == "cpu" else want)
    assert load_model(path, device=device, dtype=torch.float32).dtype is torch.float32
    with pytest.raises(ValueError, match="dtype must be one of float32, float16, bfloat16"):
        load_model(path, device=device, dtype="int8")
    with pytest.raises(ValueError, match="on cpu a model computes in float32"):
        load_model(path, device="cpu", dtype="float16")


def test_projected_coordinates_need_float64_and_any_iterator_is_a_list(checkpoints):
    module = load_model(checkpoints["minkunet"], device="cpu").module
    model = Predictor(module, Encoding({"intensity": 1}, recentre=True))
    far = cloud(300) + np.array([7e5, 6e6, 0, 0])
    with pytest.raises(ValueError, match=r"float32 has rounded its points to 0\.5"):
        model.predict(far.astype("f4"))
    found = model.predict(points for points in (far, cloud(300)))
    assert_same(*found)
