"""Each of mmengine's keys, by its effect."""

import json
import re
import shutil

import mmengine
import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from processes import run_python
from toy_checkpoints import assert_same_state
from toy_configs import DEMO, SECOND, segmentor

from mmsparse import load_model
from mmsparse.engine import Trainer, evaluate_checkpoint, load_checkpoint, load_config, train
from mmsparse.registry import HOOKS, METRICS


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("mmsparse.engine.trainer.draw_records", lambda folder: None)


@HOOKS.register_module()
class Diary(Hook):
    """Notes what it sees."""

    def before_run(self, runner):
        assert isinstance(runner, mmengine.runner.Runner)
        Diary.seen, Diary.rates = [], []

    def before_train_epoch(self, runner):
        self.seen.append(f"epoch {runner.epoch}")

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.rates.append(runner.optim_wrapper.get_lr()["lr"])

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        assert runner.message_hub.get_scalar("train/loss").current() == outputs["loss"].item()
        self.seen.append((runner.iter, batch_idx))

    def after_val_epoch(self, runner, metrics):
        self.seen.append("val")

    def after_test_iter(self, runner, batch_idx, data_batch, outputs):
        self.seen.append(len(outputs[0]["labels"]) == len(data_batch[0]["points"]))

    def after_run(self, runner):
        self.seen.append("end")


@METRICS.register_module()
class Scripted(BaseMetric):
    """A plain metric of mmengine's, which gives these scores in turn."""

    def __init__(self, scores):
        super().__init__(prefix="own")
        self.scores = iter(scores)

    def process(self, data_batch, data_samples):
        self.results.append(0)

    def compute_metrics(self, results):
        return {"acc": float(next(self.scores))}


DIARY = [dict(type="Diary")]


def files(folder):
    return sorted(path.name for path in folder.glob("*.pth") if not path.is_symlink())


def records(folder, kind):
    lines = map(json.loads, (folder / "scalars.jsonl").read_text().splitlines())
    return {line["step"]: line[kind] for line in lines if kind in line}


def rates(steps, **overrides):
    trainer = Trainer(segmentor(custom_hooks=DIARY, **overrides))
    for _ in range(steps):
        trainer.step()
    return Diary.rates


def test_a_users_hook_gets_the_runner_at_every_stage(tmp_path):
    config = segmentor(custom_hooks=DIARY, epochs=2, val_interval=4)
    train(config, tmp_path)
    first, second = [(0, 0), (1, 1), (2, 2)], [(3, 0), "val", (4, 1), "val"]
    assert Diary.seen == ["epoch 0", *first, "epoch 1", *second, "end"]
    evaluate_checkpoint(config, tmp_path / "latest.pth")
    assert Diary.seen == [True, True, "end"]


def test_an_unknown_hook_keeps_steps_out_of_a_graph(monkeypatch):
    trainer = Trainer(segmentor(custom_hooks=[*DIARY, dict(type="EMAHook")]))
    assert "the hook Diary" in trainer.meddling_hook()
    monkeypatch.setattr(Diary, "graph_safe", True, raising=False)
    assert trainer.meddling_hook() is None


def test_averaged_weights_are_scored_saved_and_resumed(tmp_path):
    config = segmentor(custom_hooks=[dict(type="EMAHook", momentum=0.25)], epochs=2)
    plain, key = Trainer(segmentor(epochs=2)), "decode_head.conv_seg.weight"
    average = None
    for _ in range(5):
        plain.step()
        weight = plain.model.state_dict()[key].clone()
        average = weight if average is None else average.lerp(weight, 0.25)
    scores = train(config, tmp_path / "whole")
    for name in ("latest.pth", "best.pth"):
        saved = load_model(tmp_path / "whole" / name, device="cpu").module.state_dict()
        torch.testing.assert_close(saved[key], average)
    assert evaluate_checkpoint(config, tmp_path / "whole/latest.pth") == scores
    train(config, tmp_path / "parts", max_steps=2)
    train(config, tmp_path / "parts", resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_early_stopping_and_the_best_checkpoint(tmp_path):
    config = segmentor(
        metric=[dict(type="Scripted", scores=[1, 5, 3, 2, 9]), segmentor().metric],
        custom_hooks=[dict(type="EarlyStoppingHook", monitor="own/acc", patience=2)],
        default_hooks__checkpoint__save_best="own/acc",
        val_interval=1,
    )
    scores = train(config, tmp_path)
    assert scores["own/acc"] == 2 and "mIoU" in scores
    assert load_checkpoint(tmp_path / "latest.pth")["step"] == 4
    assert files(tmp_path)[:2] == ["best_own_acc_step_000002.pth", "step_000002.pth"]
    assert load_checkpoint(tmp_path / "best.pth")["step"] == 2
    log = (tmp_path / "train.log").read_text()
    assert re.search(r"own/acc +5\.00", log) and "mIoU" in log
    assert evaluate_checkpoint(config, tmp_path / "best.pth")["own/acc"] == 1


def test_patience_counts_epochs_and_lasts_through_a_resume(tmp_path):
    stopping = dict(type="EarlyStoppingHook", monitor="mIoU", min_delta=100, patience=2)
    plateau = dict(type="ReduceOnPlateauLR", monitor="mIoU", threshold=1e9, patience=0)
    config = segmentor(
        custom_hooks=[stopping],
        param_scheduler=plateau | dict(rule="greater", factor=0.5),
        optimizer__lr=0.01,
        val_interval=None,
        epochs=20,
    )
    train(config, tmp_path / "whole")
    assert list(records(tmp_path / "whole", "val")) == [3, 6, 9]
    assert [one["lr"] for one in records(tmp_path / "whole", "train").values()][-1] == 0.005
    for steps in (2, 6, 7, None, None):  # off and on a validation, and after it has stopped
        train(config, tmp_path / "parts", steps, resume=True)
    assert load_checkpoint(tmp_path / "parts/latest.pth")["step"] == 9
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_a_checkpoint_at_the_end_of_an_epoch_has_the_next_epochs_rate(tmp_path):
    scheduler = dict(type="StepLR", step_size=1, gamma=0.5)
    keys = dict(param_scheduler=scheduler, optimizer__lr=0.01, val_dataset=None, custom_hooks=DIARY)
    train(config := segmentor(checkpoint_interval=3, **keys), tmp_path, max_steps=4)
    Trainer(config, state=load_checkpoint(tmp_path / "step_000003.pth")).step()
    assert Diary.rates == [[0.005]]


@pytest.mark.parametrize(
    "scheduler",
    [
        dict(type="PolyLR", by_epoch=False),
        dict(type="CosineAnnealingLR"),
        dict(type="OneCycleLR", eta_max=0.02, by_epoch=False),
    ],
)
def test_more_epochs_stretch_mmengines_schedulers(tmp_path, scheduler):
    keys = dict(param_scheduler=scheduler, val_dataset=None)
    train(segmentor(epochs=2, **keys), tmp_path)
    train(segmentor(epochs=4, custom_hooks=DIARY, **keys), tmp_path, max_steps=10, resume=True)
    resumed = Diary.rates
    assert resumed == rates(10, epochs=4, **keys)[6:]


def test_a_run_resumed_without_averaging_has_its_trained_weights(tmp_path):
    train(segmentor(val_dataset=None), tmp_path / "whole", max_steps=4)
    averaged = segmentor(val_dataset=None, custom_hooks=[dict(type="EMAHook")])
    train(averaged, tmp_path / "parts", max_steps=3)
    train(segmentor(val_dataset=None), tmp_path / "parts", max_steps=4, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_a_stated_interval_gives_those_checkpoints_and_keeps_them(tmp_path):
    hooks = dict(checkpoint=dict(interval=2, by_epoch=False, save_best=None))
    train(segmentor(default_hooks=hooks, val_interval=3), tmp_path)
    assert files(tmp_path) == [f"iter_{step}.pth" for step in (2, 4, 6, 8)]


def test_a_run_validates_several_times_and_keeps_its_best_by_default(tmp_path):
    config, first, copy = segmentor(val_interval=None), tmp_path / "first", tmp_path / "copy"
    train(config, first, max_steps=2)
    before = files(first)
    train(config, shutil.copytree(first, copy, symlinks=True), resume=True)
    scores = {step: one["mIoU"] for step, one in records(copy, "val").items()}
    assert list(scores) == [2, 4, 6, 8] and files(first) == before
    best = max(scores, key=scores.get)
    assert [name for name in files(copy) if "best" in name] == [f"best_mIoU_step_{best:06}.pth"]
    assert load_checkpoint(copy / "best.pth")["step"] == best


def test_the_best_score_lasts_when_a_finished_run_is_made_longer(tmp_path):
    keys = dict(default_hooks__checkpoint__save_best="own/acc", val_interval=None)
    train(segmentor(metric=dict(type="Scripted", scores=[1, 2, 9]), epochs=1, **keys), tmp_path)
    again = dict(type="Scripted", scores=[9, 3, 4, 5])
    train(segmentor(metric=again, epochs=3, **keys), tmp_path, resume=True)
    assert [name for name in files(tmp_path) if "best" in name] == ["best_own_acc_step_000003.pth"]


def test_a_checkpoint_cannot_name_a_file_to_delete(tmp_path):
    config = segmentor(val_interval=1, epochs=1)
    train(config, tmp_path / "run", max_steps=1)
    (own := tmp_path / "best_own.pth").mkdir()
    contents = torch.load(tmp_path / "run/latest.pth", weights_only=True)
    contents["runtime_info"] |= {"best_ckpt": str(own), "best_score": -1.0}
    torch.save(contents, tmp_path / "run/latest.pth")
    train(config, tmp_path / "run", resume=True)
    assert own.exists()


def test_mmengines_default_hooks_count_epochs_and_resume(tmp_path):
    hooks = dict(
        timer=dict(type="IterTimerHook"),
        logger=dict(type="LoggerHook", interval=3),
        checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2, save_best=None),
        sampler_seed=dict(type="DistSamplerSeedHook"),
    )
    config = segmentor(default_hooks=hooks)
    train(config, tmp_path / "whole")
    assert files(tmp_path / "whole") == ["epoch_2.pth", "epoch_3.pth"]
    assert list(records(tmp_path / "whole", "train")) == [3, 5, 6, 8]  # saving writes one too
    for steps in (4, 5, None):
        train(config, tmp_path / "parts", steps, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "NAdam"])
def test_any_optimizer_with_accumulation_resumes_exactly(tmp_path, name):
    config = segmentor(
        optim_wrapper=dict(optimizer=dict(type=name, lr=0.001), accumulative_counts=2),
        param_scheduler=[
            dict(type="LinearLR", by_epoch=False, end=2),
            dict(type="MultiStepLR", milestones=[1]),
        ],
        epochs=2,
        val_dataset=None,
    )
    trainer = Trainer(config)
    assert type(trainer.optim_wrapper.optimizer).__name__ == name
    weight, moved = next(trainer.model.parameters()), []
    for _ in range(4):
        before = weight.clone()
        trainer.step()
        moved.append(not torch.equal(weight, before))
    assert moved == [False, True, False, True]
    train(config, tmp_path / "whole")
    for steps in (1, 3, None):
        train(config, tmp_path / "parts", steps, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_paramwise_rules_and_clipping():
    rules = dict(custom_keys={"backbone": dict(lr_mult=0)}, bias_decay_mult=0)
    optimizer = dict(type="SGD", lr=2, weight_decay=0)
    wrapper = dict(optimizer=optimizer, paramwise_cfg=rules, clip_grad=dict(max_norm=0.01))
    trainer = Trainer(segmentor(optim_wrapper=wrapper, schedule=None))
    before = {name: one.clone() for name, one in trainer.model.named_parameters()}
    trainer.step()
    moves = {name: one - before[name] for name, one in trainer.model.named_parameters()}
    assert {name.split(".")[0] for name, move in moves.items() if move.any()} == {"decode_head"}
    gradients = torch.cat([one.grad.flatten() for one in trainer.model.parameters()])
    assert gradients.norm() == pytest.approx(0.01, rel=1e-3)
    head = trainer.model.decode_head.conv_seg.weight
    torch.testing.assert_close(moves["decode_head.conv_seg.weight"], -2 * head.grad)


def test_schedulers_count_whole_epochs():
    found = rates(7, optimizer__lr=1, param_scheduler=dict(type="StepLR", step_size=1, gamma=0.5))
    assert found == [[1]] * 3 + [[0.5]] * 3 + [[0.25]]


def test_one_cycle_keeps_each_groups_multiple():
    scheduler = dict(type="OneCycleLR", eta_max=0.1, by_epoch=False, total_steps=9, div_factor=10)
    rules = dict(custom_keys={"backbone": dict(lr_mult=0.1)})
    (first,) = rates(1, param_scheduler=scheduler, optim_wrapper__paramwise_cfg=rules)
    assert sorted(first) == pytest.approx([0.001, 0.01])


def test_the_rate_follows_the_total_batch():
    settings = dict(auto_scale_lr=dict(base_batch_size=16), optimizer__lr=0.8, schedule=None)
    assert rates(1, **settings) == [[pytest.approx(0.1)]]
    assert rates(1, batch_size=3, optim_wrapper__accumulative_counts=2, **settings) == [
        [pytest.approx(0.3)]
    ]


def test_a_reference_batch_belongs_to_its_rate(tmp_path):
    (child := tmp_path / "child.py").write_text(f"_base_ = {str(SECOND)!r}\nbatch_size = 3\n")
    assert load_config(child).auto_scale_lr == {"base_batch_size": 48}
    one_cycle = [dict(type="OneCycleLR", eta_max=0.1)]
    for own in ({"optimizer.lr": 0.0005}, {"optimizer.lr": 0.0018}, {"param_scheduler": one_cycle}):
        assert load_config(child, own).auto_scale_lr is None
    child.write_text(child.read_text() + "optimizer = dict(lr=0.0018)\n")  # as its base has it
    assert load_config(child).auto_scale_lr is None
    assert load_config("pointpillars_kitti").auto_scale_lr == {"base_batch_size": 48}


def test_mmengines_keys_replace_the_short_ones_through_bases(tmp_path):
    child, grandchild = tmp_path / "child.py", tmp_path / "grandchild.py"
    child.write_text(
        f"_base_ = {str(DEMO)!r}\noptim_wrapper = dict(optimizer=dict(type='Adam', lr=0.5))\n"
        "param_scheduler = dict(type='ConstantLR')\n"
        "default_hooks = dict(logger=dict(interval=7))\n"
    )
    assert not {"optimizer", "schedule", "log_interval"} & load_config(child).source.keys()
    grandchild.write_text("_base_ = 'child.py'\noptimizer = dict(lr=0.1)\n")
    for arguments in ((child, {"optimizer.lr": 0.1}), (grandchild,)):
        with pytest.raises(ValueError, match=r"as optim_wrapper\.optimizer replaces it"):
            load_config(*arguments)


def test_the_amp_wrapper_chooses_the_type():
    config = segmentor(optim_wrapper=dict(type="AmpOptimWrapper", dtype="bfloat16"))
    assert config.amp_dtype(torch.device("cuda")) == torch.bfloat16
    assert Trainer(config).amp is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(custom_hooks=[dict(type="EmaHook")]), "did you mean EMAHook"),
        (dict(default_hooks__logger__intreval=3), "did you mean interval"),
        (dict(default_hooks__checkpoint__intreval=3), "unknown key default_hooks.checkpoint.intr"),
        (dict(default_hooks__checkpoint__save_best="mAP"), "save_best is mAP, but the scores are"),
        (dict(optim_wrapper__acumulative_counts=2), "acumulative_counts"),
        (dict(optim_wrapper__paramwise_cfg__norm_decay=0), "did you mean norm_decay_mult"),
        (dict(optim_wrapper__paramwise_cfg__custom_keys=dict(bakbone={})), "mean backbone"),
        (dict(optim_wrapper__paramwise_cfg__custom_keys__head=dict(lr_mul=0)), "mean lr_mult"),
        (dict(default_hooks__checkpoint__save_best="err"), "default_hooks: "),
        (dict(default_hooks__checkpoint__by_epoch=True, checkpoint_interval=8), "change nothing"),
        (dict(custom_hooks=[dict(type="EarlyStoppingHook", monitor="acc")]), "monitor is acc, but"),
        (dict(param_scheduler=dict(type="ReduceOnPlateauLR")), "monitor is loss, but the scores"),
        (dict(param_scheduler=dict(type="ReduceOnPlateauLR"), val_dataset=None), "no val_dataset"),
        (dict(model__init_cfg=dict(type="Xavier", layer=["Linear", "Lnear"])), "the layers are"),
        (dict(resume=True), "set --resume"),
        (dict(default_scope="absent_package"), "has a registry.py"),
        (dict(optim_wrapper=dict(type="ApexOptimWrapper")), "or a subclass"),
        (dict(param_scheduler=[dict(type="StepLR", stepsize=1)]), "stepsize"),
        (dict(metric=[segmentor().metric] * 2), "give one of them a prefix"),
        (dict(train_cfg=dict(max_epochs=2)), "set epochs and val_interval"),
        (dict(sync_bn="torch"), "set sync_norms"),
        (dict(sync_norms="torch"), "sync_norms must be True or False"),
        (dict(custom_imports=dict(imports=["absent_package"])), "on PYTHONPATH"),
    ],
)
def test_mistakes_are_named(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train(segmentor(**overrides), tmp_path, max_steps=1)


def test_custom_imports_and_a_default_scope(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("")
    (tmp_path / "lab/registry.py").write_text(
        "import mmengine\nHOOKS = mmengine.Registry('hook', parent=mmengine.HOOKS, scope='lab')\n"
    )
    (tmp_path / "lab/hooks.py").write_text(
        "from mmengine.hooks import Hook\nfrom lab.registry import HOOKS\n"
        "@HOOKS.register_module()\nclass Diary(Hook):\n"
        "    def after_run(self, runner): print('scope', runner.default_scope.scope_name)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    keys = dict(custom_imports=dict(imports=["lab.hooks"]), default_scope="lab", custom_hooks=DIARY)
    train(segmentor(**keys), tmp_path / "run", max_steps=1)
    assert mmengine.DefaultScope.get_current_instance() is None
    resume = "-m", "mmsparse", "train", "run/config.py", "--resume", "--max-steps=2"
    assert "scope lab" in run_python(*resume, cwd=tmp_path).stdout
    assert "custom_imports" not in load_checkpoint(tmp_path / "run/latest.pth")["config"]


def test_training_needs_no_working_opencv(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    code = "from toy_configs import *; import mmsparse.engine as e; e.train(segmentor(), 'run', 1)"
    run_python("-c", code, cwd=tmp_path)
    assert (tmp_path / "run/latest.pth").exists()
