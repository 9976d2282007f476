"""`EMACallback` in real Lightning trainers."""

import os
import warnings
from types import SimpleNamespace

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from accelerator import no_host_waits, on_an_accelerator, on_cuda
from fsdp_ema import EMAError, cli, schedules
from fsdp_ema.integrations.lightning import EMACallback
from lightning_runs import (
    SCHEDULE,
    AlreadyLaunched,
    batches,
    make_module,
    make_trainer,
    self_supervised,
)
from models import Net, loss, outputs, plain_outputs, whole
from ranks import barrier, on_ranks, run
from reference import assert_close, assert_same, pick

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def average_of(callback):
    return {name.removeprefix("net."): value for name, value in callback.ema.weights().items()}


def whole_loop(folder, strategy):
    """What one rank sees. The tests below share this run, and each judges a part."""

    def start(seed, *callbacks, **options):
        callback = EMACallback(SCHEDULE)
        trainer = make_trainer(folder, callback, *callbacks, strategy=strategy, **options)
        return make_module(seed=seed), callback, trainer

    class SaveInValidation(lightning.pytorch.Callback):
        def on_validation_epoch_end(self, trainer, module):
            if trainer.global_step == 3:
                trainer.save_checkpoint(folder / "inside.ckpt")

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    options = {"max_epochs": 2, "accumulate_grad_batches": 4}
    module, callback, trainer = start(
        0, SaveInValidation(), saver, enable_checkpointing=True, **options
    )
    trainer.fit(module, batches(12), batches(1))
    seen = SimpleNamespace(strategy=strategy, folder=folder, resumed=[], alone=[])
    seen.is_sharded = isinstance(module.net.gate.weight, DTensor)
    seen.logged_updates = int(trainer.callback_metrics["ema/update_count"])
    seen.average, seen.expected_average = whole(average_of(callback)), module.reference.average
    seen.expected_state = module.reference.state()
    seen.validated, seen.final, seen.metrics = (
        module.seen[-1],
        whole(module),
        callback.ema.metrics(),
    )
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    seen.exported = load_file(callback.ema.export(folder / "ema.safetensors"))
    callback.restore_live_weights()
    seen.live, seen.live_outputs = whole(module), outputs(module.net)

    for name in ("inside.ckpt", "step=3.ckpt"):
        resumed, its_callback, its_trainer = start(1, **options)
        its_trainer.fit(resumed, batches(12), batches(1), ckpt_path=folder / name)
        its_callback.restore_live_weights()
        average = whole(average_of(its_callback))
        seen.resumed.append((whole(resumed), average, its_callback.ema.metrics()))

    for stage in ("validate", "test", "predict"):
        alone, its_callback, its_trainer = start(2)
        getattr(its_trainer, stage)(alone, batches(1), ckpt_path=folder / "step=6.ckpt")
        final = whole(alone)
        its_callback.restore_live_weights()
        seen.alone.append((alone.seen, final, whole(alone)))
    return seen


@pytest.fixture(scope="module", params=["auto", "ddp", "fsdp_sharded", "fsdp_one_file"])
def each_rank(request, tmp_path_factory):
    world = 0 if request.param == "auto" else 2
    return run(world, whole_loop, tmp_path_factory.mktemp(request.param), request.param)


def test_fit_averages_once_for_each_optimizer_step(each_rank):
    for seen in each_rank:
        assert seen.is_sharded == seen.strategy.startswith("fsdp")
        assert seen.metrics["ema/step"] == seen.metrics["ema/update_count"] == 6
        assert seen.logged_updates == 6
        assert_close(seen.average, seen.expected_average)


def test_validation_sees_the_average_and_leaves_the_live_weights(each_rank):
    for seen in each_rank:
        averaged = plain_outputs(seen.expected_state)
        torch.testing.assert_close(seen.validated, averaged)
        assert not torch.allclose(seen.live_outputs, averaged, atol=1e-3)


def test_a_resume_is_exact_even_from_a_save_inside_validation(each_rank):
    for seen in each_rank:
        for live, average, metrics in seen.resumed:
            assert_same(live, seen.live)
            assert_same(average, seen.average)
            assert metrics == seen.metrics


def test_validate_test_and_predict_alone_see_a_checkpoints_average(each_rank):
    for seen in each_rank:
        for results, final, live in seen.alone:
            torch.testing.assert_close(results, [plain_outputs(seen.expected_state)])
            assert_same(final, seen.final)
            assert_same(live, seen.live)


def test_a_checkpoints_model_is_the_average_also_with_weights_only(each_rank):
    seen = each_rank[0]
    assert_same(seen.final, seen.exported)
    for name in ("step=6.ckpt", "weights.ckpt"):
        if seen.strategy == "fsdp_sharded":
            stored = {"state_dict": whole(seen.live)}
            dcp.load(stored, checkpoint_id=seen.folder / name, no_dist=True)
        else:
            stored = type(make_module()).load_from_checkpoint(seen.folder / name)
            stored = {"state_dict": stored.state_dict()}
        assert_same(stored["state_dict"], seen.exported)


def test_a_file_with_unknown_classes_or_weights_only_exports_with_no_flag(tmp_path):
    module, callback = make_module(), EMACallback()
    module.net.embed.requires_grad_(False)
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(config=AlreadyLaunched())
    trainer = make_trainer(tmp_path, callback)
    trainer.fit(module, batches(3))
    expected = load_file(callback.ema.export(tmp_path / "expected.safetensors"))
    for weights_only in (False, True):
        trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=weights_only)
        assert cli.main(["export", f"{tmp_path}/last.ckpt", f"{tmp_path}/out.safetensors"]) == 0
        assert_same(load_file(tmp_path / "out.safetensors"), expected)


def test_a_resume_without_the_callback_warns_and_without_validation_the_model_is_live(tmp_path):
    for validate in (False, True):
        trainer = make_trainer(tmp_path, callback := EMACallback(validate=validate))
        trainer.fit(module := make_module(), batches(3))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        stored = torch.load(tmp_path / "last.ckpt")
        callback.restore_live_weights()
        assert_same(stored["current_model_state" if validate else "state_dict"], module)
    with pytest.warns(UserWarning, match="add the following callbacks.*EMACallback"):
        make_trainer(tmp_path).fit(make_module(), batches(3), ckpt_path=tmp_path / "last.ckpt")


def test_the_export_is_the_averaged_module(each_rank, tmp_path):
    for seen in each_rank:
        assert_close(seen.exported, {f"net.{k}": v for k, v in seen.expected_state.items()})
    last, out = seen.folder / "step=6.ckpt", tmp_path / "offline.safetensors"
    assert cli.main(["inspect", str(last)]) == cli.main(["export", str(last), str(out)]) == 0
    assert_same(load_file(out), seen.exported)
    if seen.strategy == "fsdp_sharded":
        keys = "--key", "state_dict.fsdp_ema", "--model-key", "state_dict"
        assert cli.main(["export", str(last), str(out), *keys]) == 0
        assert_same(load_file(out), seen.exported)


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
@pytest.mark.parametrize("manual", [False, True])
def test_4_batches_to_a_step_make_3_updates_of_12(package, manual, tmp_path):
    module, callback = make_module(package, manual=manual), EMACallback(SCHEDULE)
    options = {} if manual else {"accumulate_grad_batches": 4}
    make_trainer(tmp_path, callback, package=package, **options).fit(module, batches(12))
    assert callback.ema.num_updates == 3
    assert_close(average_of(callback), module.reference.average)


def test_a_window_is_the_mean_of_its_steps(tmp_path):
    module, callback, seen = make_module(), EMACallback(schedules.Window(2, every=3)), []
    module.on_train_batch_end = lambda *_: seen.append(whole(module.net)["gate.weight"])
    make_trainer(tmp_path, callback).fit(module, batches(7))
    assert_close({"w": average_of(callback)["gate.weight"]}, {"w": (seen[4] + seen[5]) / 2})


def test_only_the_callback_that_validates_is_seen_and_each_is_stored(tmp_path):
    def callbacks():
        return EMACallback(0.9, validate=False), EMACallback(SCHEDULE, validate=False)

    module, saved, loaded = make_module(), callbacks(), callbacks()
    trainer = make_trainer(tmp_path, *saved)
    trainer.fit(module, batches(3), batches(1))
    assert torch.equal(module.seen[-1], outputs(module.net))
    trainer.save_checkpoint(tmp_path / "two.ckpt")
    make_trainer(tmp_path, *loaded).validate(make_module(), batches(1), tmp_path / "two.ckpt")
    for before, after in zip(saved, loaded, strict=True):
        assert_same(after.ema.weights(), before.ema.weights())
    with pytest.raises(ValueError, match="one average only"):
        make_trainer(tmp_path, EMACallback(), EMACallback()).fit(make_module(), batches(1))


def from_an_older_checkpoint(folder, place):
    older = {f"net.{name}": value.detach() for name, value in Net(seed=7).named_parameters()}

    class Older(lightning.pytorch.Callback):
        def state_dict(self):
            return {"ema_shadow_params": older} if place == "callback" else {}

        def on_save_checkpoint(self, trainer, module, checkpoint):
            if place == "top":
                checkpoint["ema_shadow_params"] = older

    first = make_module()
    trainer = make_trainer(folder, Older(), strategy="fsdp_one_file")
    trainer.fit(first, batches(3))
    trainer.save_checkpoint(folder / "older.ckpt")
    barrier()
    module, callback = make_module(seed=1), EMACallback(0.5)
    trainer = make_trainer(folder, callback, strategy="fsdp_one_file", max_epochs=2)
    if place == "nowhere":
        older = whole(dict(first.named_parameters()))
        with pytest.warns(UserWarning, match="holds no average"):
            trainer.fit(module, batches(1), ckpt_path=folder / "older.ckpt")
    else:
        trainer.fit(module, batches(1), ckpt_path=folder / "older.ckpt")
    callback.restore_live_weights()
    live, ours = whole(module), callback.ema.weights()
    assert callback.ema.step == 4
    assert_close({k: ours[k] for k in older}, {k: (v + live[k]) / 2 for k, v in older.items()})


@pytest.mark.parametrize("place", ["top", "callback", "nowhere"])
def test_resume_from_a_checkpoint_of_an_older_callback_or_of_none(place, tmp_path):
    run(2, from_an_older_checkpoint, tmp_path, place)


def test_an_exception_in_validation_gives_the_live_weights_back(tmp_path):
    class Fail(lightning.pytorch.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.live = whole(module)

        def on_validation_batch_end(self, *_):
            raise KeyError("in validation")

    module, fail = make_module(), Fail()
    trainer = make_trainer(tmp_path, EMACallback(0.5), fail, num_sanity_val_steps=0)
    with pytest.raises(KeyError, match="in validation"):
        trainer.fit(module, batches(2), batches(1))
    assert_same(module, fail.live)


@on_ranks(2)
def test_the_export_of_a_sharded_run_is_the_model_that_was_validated(tmp_path):
    os.chdir(tmp_path)
    module, callback = make_module(), EMACallback(schedules.Power(sigma_rel=0.1))
    make_trainer(tmp_path, callback, strategy="fsdp_sharded").fit(module, batches(3), batches(1))
    callback.ema.export("ema.safetensors")
    exported = {k.removeprefix("net."): v for k, v in load_file("ema.safetensors").items()}
    torch.testing.assert_close(plain_outputs(exported), module.seen[-1])


@pytest.mark.parametrize("strategy", ["auto", "fsdp_one_file"])
def test_resume_from_a_checkpoint_of_lightnings_own_weight_averaging(strategy, tmp_path):
    theirs = lightning.pytorch.callbacks.WeightAveraging(avg_fn=lambda old, new, _: (old + new) / 2)
    trainer, first = make_trainer(tmp_path, theirs, max_epochs=2), make_module()

    class SaveAndStop(lightning.pytorch.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "theirs.ckpt")
            torch.save((whole(module), whole(theirs._average_model.module)), tmp_path / "both.pt")
            trainer.should_stop = True

    trainer.callbacks.append(SaveAndStop())
    trainer.fit(first, batches(3))
    run(2 * (strategy != "auto"), after_weight_averaging, tmp_path, strategy)


def after_weight_averaging(folder, strategy):
    (live, average), module, callback = (
        torch.load(folder / "both.pt"),
        make_module(seed=1),
        EMACallback(0.5),
    )
    assert not torch.equal(live["net.gate.weight"], average["net.gate.weight"])
    trainer = make_trainer(folder, callback, strategy=strategy)
    trainer.fit(module, batches(3), ckpt_path=folder / "theirs.ckpt")  # its one epoch is over
    callback.restore_live_weights()
    assert_same(module, live)
    assert_same(callback.ema.weights(), {name: average[name] for name in callback.ema.weights()})
    assert callback.ema.step == 3


def test_a_checkpoint_at_a_url_carries_the_average(bucket, tmp_path):
    saved, loaded, module = EMACallback(0.5), EMACallback(0.5), make_module()
    trainer = make_trainer(tmp_path, saved)
    trainer.fit(module, batches(3), batches(1))
    saved.restore_live_weights()
    assert trainer.callback_metrics["ema/distance"] == pytest.approx(
        saved.ema.health()["ema/distance"]
    )
    trainer.save_checkpoint(f"{bucket}/last.ckpt")
    make_trainer(tmp_path, loaded).validate(make_module(seed=1), batches(1), f"{bucket}/last.ckpt")
    assert_same(loaded.ema.weights(), saved.ema.weights())


@on_ranks(2)
def test_without_lightnings_private_flag_a_save_fails(tmp_path):
    module, callback = make_module(), EMACallback(0.5)
    trainer = make_trainer(tmp_path, callback, strategy="fsdp_sharded")
    trainer.fit(module, batches(1))
    del trainer.strategy._save_distributed_checkpoint
    with pytest.raises(EMAError, match="saves shards or one file"):
        trainer.save_checkpoint(tmp_path / "last.ckpt")


@on_an_accelerator
def test_the_callback_adds_no_wait_for_the_device_to_a_batch(kind, tmp_path):
    module, callback = make_module(), EMACallback(0.5)

    class Measure(lightning.pytorch.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.to(kind)
            callback.ema.weights()  # the average follows the model there
            with no_host_waits(kind):
                callback.on_train_batch_end(trainer, module)
            self.device = module.device.type
            module.to("cpu")

    make_trainer(tmp_path, callback, measure := Measure()).fit(module, batches(1))
    assert measure.device == kind


def test_a_schedule_free_optimizer_that_switches_modes_around_validation_trains_alike(tmp_path):
    from schedulefree import AdamWScheduleFree

    class Module(type(make_module())):
        def configure_optimizers(self):
            return AdamWScheduleFree(self.parameters(), lr=0.05)

        def on_train_start(self):
            self.optimizers().train()

        def on_validation_start(self):
            self.optimizers().eval()

        def on_validation_end(self):
            self.optimizers().train()

    def fit(*callbacks):
        trainer = make_trainer(tmp_path, *callbacks, max_epochs=2)
        trainer.fit(module := Module(), batches(3), batches(1))
        return module

    averaged = fit(callback := EMACallback(0.5))
    final = whole(averaged)
    averaged.trainer.validate(averaged, batches(1), verbose=False)
    averaged.optimizers().eval(), averaged.optimizers().train()
    assert_same(averaged, final)

    averaged = fit(callback := EMACallback(0.5))
    callback.restore_live_weights()
    assert_same(averaged, fit())
    assert torch.equal(averaged.seen[-1], plain_outputs(whole(averaged.net) | average_of(callback)))


def test_the_average_follows_lightnings_model_pruning(tmp_path):
    module = make_module()
    module.on_train_start = lambda: None  # its reference goes by the names
    pruning = lightning.pytorch.callbacks.ModelPruning(
        "l1_unstructured", [(module.net.blocks[0].up, "weight")], amount=0.25
    )
    trainer = make_trainer(tmp_path, callback := EMACallback(0.5), pruning, max_epochs=2)
    trainer.fit(module, batches(3), batches(1))
    average = average_of(callback)["blocks.0.up.weight"]
    assert torch.equal(average == 0, module.net.blocks[0].up.weight == 0) and not average.all()


@pytest.mark.parametrize("way", ["submodule", "name, stored", "own average"])
@on_ranks(2)
def test_a_teacher_inside_the_module_follows_its_student_and_resumes(way, tmp_path):
    def fit(seed, epochs, **options):
        module, callbacks = self_supervised(seed, way == "own average"), []
        if way == "submodule":
            callbacks = [EMACallback(SCHEDULE, target=module.teacher)]
        elif way == "name, stored":
            callbacks = [EMACallback(SCHEDULE, target="teacher", store_in_target=True)]
        trainer = make_trainer(tmp_path, *callbacks, strategy="fsdp_sharded", max_epochs=epochs)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(target|replaced)")
            trainer.fit(module, batches(2), batches(1), **options)
        for callback in callbacks:
            callback.restore_live_weights()
        return module, trainer

    unbroken, _ = fit(0, epochs=2)
    if way != "own average":
        parameters = dict(unbroken.teacher.named_parameters())
        assert_close(parameters, pick(unbroken.reference.average, parameters))
    fit(0, epochs=1)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, _ = fit(5, epochs=2, ckpt_path=tmp_path / "half.ckpt")
    assert_same(resumed.teacher, unbroken.teacher)
    assert not torch.equal(whole(resumed.teacher)["gate.weight"], whole(resumed.net)["gate.weight"])


def test_a_teacher_that_could_follow_two_parts_of_the_module_asks_which(tmp_path):
    module = self_supervised(0)
    module.twin = Net(3)
    with pytest.raises(ValueError, match=r"'net\.', 'twin\.'.*target_names"):
        make_trainer(tmp_path, EMACallback(target="teacher")).fit(module, batches(1))


def test_a_gan_has_one_update_for_each_batch_in_which_its_weights_were_stepped(tmp_path):
    class Gan(type(make_module())):
        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.net.blocks, self.net.gate)]

        def training_step(self, _, index):
            self.manual_backward(loss(self.net, index))
            if index == 5:
                self.trainer.optimizers = self.configure_optimizers()
            for optimizer in self.trainer.optimizers[: (0, 1, 1, 2)[min(index, 3)]]:
                optimizer.step()

    (module := Gan()).automatic_optimization = False
    make_trainer(tmp_path, callback := EMACallback(0.5)).fit(module, batches(8))
    assert callback.ema.step == 7


def test_a_resume_with_no_average_keeps_the_teacher_of_the_checkpoint(tmp_path):
    (trainer := make_trainer(tmp_path)).fit(first := self_supervised(0), batches(1))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed, trainer = self_supervised(5), make_trainer(tmp_path, EMACallback(target="teacher"))
    trainer.validate(resumed, batches(1), ckpt_path=tmp_path / "last.ckpt")
    assert_same(resumed.teacher, first.teacher)


@on_cuda
def test_a_run_on_a_gpu_validates_the_average_and_resumes(kind, tmp_path):
    def fit(seed, strategy, epochs, **given):
        module, callback = make_module(seed=seed), EMACallback(SCHEDULE)
        trainer = make_trainer(
            tmp_path, callback, strategy=strategy, accelerator=kind, max_epochs=epochs
        )
        trainer.fit(module, batches(3), batches(1), **given)
        assert module.seen[-1].device.type == kind
        return module, callback, trainer

    for strategy in ("auto", "fsdp_sharded"):
        module, callback, _ = fit(0, strategy, epochs=2)
        assert isinstance(module.net.gate.weight, DTensor) == (strategy != "auto")
        assert_close(average_of(callback), module.reference.average)
        expected = plain_outputs(module.reference.state())
        torch.testing.assert_close(module.seen[-1].cpu(), expected, rtol=1e-4, atol=1e-4)
        fit(0, strategy, epochs=1)[2].save_checkpoint(path := tmp_path / f"{strategy}.ckpt")
        _, resumed, _ = fit(1, strategy, epochs=2, ckpt_path=path)
        assert_same(average_of(resumed), average_of(callback))
