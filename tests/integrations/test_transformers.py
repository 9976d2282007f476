"""`EMATrainer` in the real `Trainer` of transformers."""

import os
import shutil
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    TrainerCallback,
    default_data_collator,
)
from transformers import Seq2SeqTrainer as OtherTrainer

from accelerator import no_host_waits, on_an_accelerator, on_cuda
from fsdp_ema import cli
from fsdp_ema.integrations.transformers import EMATrainer, EMATrainerMixin
from huggingface import TOKENS, as_launched, llama, logits
from manual import run_example
from models import whole
from ranks import barrier, on_ranks, run
from reference import assert_close, assert_same
from transformers_runs import DATA, Follow, arguments, opened, partly_trained, plain, start


@pytest.mark.parametrize("fsdp", [None, "FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@on_ranks(2)
def test_train_evaluate_resume_and_export(fsdp, tmp_path):
    as_launched(fsdp)
    follow, options = Follow(), {"fsdp": fsdp, "eval_strategy": "steps", "eval_steps": 2}
    trainer = start(tmp_path / "run", 0, follow, **options)
    trainer.train()
    assert isinstance(trainer.model.lm_head.weight, DTensor) == bool(fsdp)
    assert trainer.ema.num_updates == 6
    assert_close(trainer.ema.weights(), follow.reference.average)
    history = trainer.state.log_history
    assert [log["ema/step"] for log in history if "ema/step" in log] == [3, 6]

    averaged, live = plain(follow.reference.state()), follow.live
    losses = [log["eval_loss"] for log in history if "eval_loss" in log]
    assert losses[-1] == pytest.approx(averaged(TOKENS, labels=TOKENS).loss.item(), abs=1e-5)
    assert losses[-1] != pytest.approx(plain(live)(TOKENS, labels=TOKENS).loss.item(), abs=1e-5)
    torch.testing.assert_close(torch.tensor(trainer.predict(DATA).predictions), logits(averaged))
    trainer.save_model(tmp_path / "saved")
    barrier()
    for name in ("saved", "run/checkpoint-6")[: 1 if fsdp == "SHARDED_STATE_DICT" else 2]:
        assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / name), averaged)
    assert_close(trainer.model, averaged)
    trainer.restore_live_weights()
    assert_same(trainer.model, live)

    resumed = start(tmp_path / "resumed", 1, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-4"))
    resumed.restore_live_weights()
    assert_same(resumed.model, live)
    assert_same(resumed.ema.weights(), trainer.ema.weights())
    assert resumed.ema.metrics() == trainer.ema.metrics()


@on_ranks(2)
def test_a_window_from_a_config_is_the_mean_of_its_steps(tmp_path):
    class Record(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            seen.append(whole(model)["lm_head.weight"])

    as_launched(fsdp=True)
    seen, window = [], {"decay": {"type": "window", "steps": 2, "every": 4}}
    trainer = start(tmp_path, 0, Record(), ema=window, fsdp="FULL_STATE_DICT", save_strategy="no")
    trainer.train()
    assert len(seen) == 6
    assert_close({"w": trainer.ema.weights()["lm_head.weight"]}, {"w": (seen[2] + seen[3]) / 2})


@on_ranks(2)
def test_the_example_in_the_docs(tmp_path):
    as_launched(fsdp=True)
    os.chdir(tmp_path)
    args = arguments("run", "FULL_STATE_DICT", max_steps=2, save_strategy="no")
    given = {"model": llama(), "args": args, "train": DATA, "held_out": DATA}
    trainer = run_example("docs/integrations.md", "Trainers", **given)["trainer"]
    assert isinstance(trainer.model.lm_head.weight, DTensor)
    seen = torch.tensor(trainer.predict(DATA).predictions)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("final")), seen)


@on_ranks(0)
def test_the_mixin_on_another_trainer_ends_with_the_best_checkpoints_average(tmp_path):
    class Mine(EMATrainerMixin, OtherTrainer):
        pass

    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    trainer = start(tmp_path, 0, kind=Mine, eval_steps=2, **best)
    trainer.train()
    assert trainer.ema.step == trainer.state.best_global_step < 6
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@on_ranks(0)
def test_a_run_that_had_no_average_can_turn_it_on(tmp_path):
    without = start(tmp_path, 0, ema=False)
    without.train()
    assert without.ema is None
    shutil.rmtree(tmp_path / "checkpoint-6")
    follow = Follow()
    trainer = start(tmp_path, 1, follow)
    with pytest.warns(UserWarning, match="holds no average"):
        trainer.train(resume_from_checkpoint=True)
    assert (trainer.ema.step, trainer.ema.num_updates) == (6, 2)
    assert_close(trainer.ema.weights(), follow.reference.average)
    trainer.restore_live_weights()
    assert_same(trainer.model, without.model)

    with pytest.warns(UserWarning, match="holds no average"):
        trainer._load_from_checkpoint(resume_from_checkpoint=f"{tmp_path}/checkpoint-2")
    assert trainer.ema.step == 2
    assert_same(trainer.ema.weights(), opened("whole", tmp_path / "checkpoint-2"))


@on_ranks(0)
def test_a_reference_that_the_checkpoint_lacks_keeps_its_weights_and_says_so(tmp_path):
    class WithReference(EMATrainer):
        ref_model = llama(seed=5)

    start(tmp_path, 0, ema=False).train()
    kind = partial(WithReference, reference_ema={"decay": 0.9})
    with pytest.warns(UserWarning, match="'reference_ema', so the reference keeps its present"):
        start(tmp_path, 1, kind=kind, ema=False).train(resume_from_checkpoint=True)
    assert_same(WithReference.ref_model, llama(seed=5))


@pytest.mark.parametrize("ema", [True, False])
@on_ranks(0)
def test_a_resume_that_leaves_the_saved_reference_behind_says_so(ema, tmp_path):
    class WithReference(EMATrainer):
        ref_model = llama(seed=5)

    start(tmp_path, 0, kind=partial(WithReference, reference_ema={"decay": 0.9}), ema=ema).train()
    with pytest.warns(UserWarning, match="resume with reference_ema= as before"):
        start(tmp_path, 1, kind=WithReference, ema=ema).train(resume_from_checkpoint=True)


@on_ranks(0)
def test_with_validation_off_it_evaluates_the_live_weights_and_still_logs_its_health(tmp_path):
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = start(tmp_path, 0, ema={"decay": 0.9, "validation": False}, **options)
    trainer.train()
    assert trainer.state.log_history[-2].items() >= trainer.ema.health().items()
    expected = plain(whole(trainer.model))(TOKENS, labels=TOKENS).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-5)

    assert cli.main(["inspect", f"{tmp_path}/checkpoint-2"]) == 0
    assert cli.main(["export", f"{tmp_path}/checkpoint-2", f"{tmp_path}/shipped"]) == 0
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "shipped"), trainer.ema.weights())


@on_an_accelerator
def test_logging_a_training_step_adds_no_wait_for_the_device(kind, tmp_path):
    trainer = start(tmp_path, 0, max_steps=1, save_strategy="no")
    trainer.train()
    trainer.model.to(kind), trainer.ema.weights()
    with no_host_waits(kind):
        trainer.ema.update()
        trainer.log({"loss": 1.0})
    assert trainer.state.log_history[-1]["ema/step"] == 2


@pytest.mark.parametrize("kind", ["frozen", "lora"])
@pytest.mark.parametrize(
    ("world", "fsdp"), [(0, None), (2, "FULL_STATE_DICT"), (2, "SHARDED_STATE_DICT")]
)
def test_every_way_out_gives_the_model_that_was_evaluated(kind, world, fsdp, tmp_path):
    seen = run(world, train_a_part, tmp_path, kind, fsdp)[0]
    assert cli.main(["inspect", f"{tmp_path}/run"]) == 0
    assert cli.main(["export", f"{tmp_path}/run", f"{tmp_path}/exported"]) == 0
    in_checkpoint = [] if fsdp == "SHARDED_STATE_DICT" else ["run/checkpoint-3"]
    for name in ("saved", "exported", *in_checkpoint):
        torch.testing.assert_close(logits(opened(kind, tmp_path / name)), seen)
        if in_checkpoint or name == "saved":
            assert AutoTokenizer.from_pretrained(tmp_path / name)("a")["input_ids"] == [1]


def train_a_part(folder, kind, fsdp):
    if fsdp:
        as_launched(fsdp)
    words = Tokenizer(WordLevel({"?": 0, "a": 1}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")

    def make(name, **options):
        given = arguments(folder / name, fsdp, num_train_epochs=1, label_names=["labels"])
        data = {"train_dataset": DATA, "data_collator": default_data_collator}
        return EMATrainer(
            partly_trained(kind), given, processing_class=tokenizer, **data, **options
        )

    trainer = make("run")
    trainer.train()
    trainer.save_model(folder / "saved")
    seen = torch.tensor(trainer.predict(DATA).predictions)
    trainer.restore_live_weights()
    for ema in (True, None):
        resumed = make("resumed", ema=ema)
        resumed.train(resume_from_checkpoint=str(folder / "run/checkpoint-2"))
        resumed.restore_live_weights()
        assert_same(resumed.model, trainer.model)
    return seen


@on_ranks(0)
def test_validation_of_both_logs_the_live_figures_beside_the_averages(tmp_path):
    def train(validation):
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
        trainer = start(tmp_path, 0, ema={"validation": validation}, **options)
        trainer.train()
        last = [log for log in trainer.state.log_history if "eval_loss" in log][-1]
        return last, torch.get_rng_state()

    (both, stream), (averaged, same_stream), (live, _) = map(train, ("both", True, False))
    assert both["eval_loss"] == averaged["eval_loss"] != live["eval_loss"] == both["eval_live_loss"]
    assert torch.equal(stream, same_stream)


@pytest.mark.parametrize("fsdp", [None, "SHARDED_STATE_DICT"])
@on_cuda
def test_a_run_on_a_gpu_evaluates_the_average_and_resumes(kind, fsdp, tmp_path):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="localhost")
    follow, options = Follow(), {"fsdp": fsdp, "use_cpu": False}
    trainer = start(tmp_path / "run", 0, follow, **options)
    trainer.train()
    weight = trainer.model.lm_head.weight
    assert weight.device.type == kind and isinstance(weight, DTensor) == bool(fsdp)
    assert_close(trainer.ema.weights(), follow.reference.average)
    expected = plain(follow.reference.state())(TOKENS, labels=TOKENS).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    resumed = start(tmp_path / "resumed", 1, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-4"))
    assert_close(resumed.ema.weights(), trainer.ema.weights())
