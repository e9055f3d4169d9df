"""A run that resumes from our checkpoint has the losses of one that never stopped, bit for bit."""

import os
import pickle

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import weightpack
from support import assert_same
from weightpack import ArgumentError
from weightpack._integrations.checkpoints import state
from weightpack.torch import load_state, pack_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
TOKENS = torch.randint(512, (24, 8), generator=torch.Generator().manual_seed(0))


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=512, attention_dropout=0.1, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def trainer_for(model, folder, **settings):
    class Recording(transformers.Trainer):
        def training_step(self, *arguments, **options):
            loss = super().training_step(*arguments, **options)
            self.losses.append(loss.item())
            return loss

    usual = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = transformers.TrainingArguments(folder, **usual | quiet | settings)
    trainer = Recording(model, arguments, train_dataset=examples, eval_dataset=examples[:2])
    trainer.losses = []
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    return trainer


def with_adapter(seed):
    model = llama(0)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize(("make", "background"), [(llama, False), (llama, True), (with_adapter, True)])
def test_transformers_resumes_exactly(tmp_path, make, background):
    plain = trainer_for(make(0), tmp_path / "plain")
    plain.train()
    first = trainer_for(make(0), tmp_path / "packed")
    pack_checkpoints(first, background=background)
    first.train()
    assert first.losses == plain.losses
    assert sorted(os.listdir(tmp_path / "packed")) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    assert not list((tmp_path / "packed").rglob("*.safetensors"))
    for run in "packed", "plain":
        resumed = trainer_for(make(1), tmp_path / "resumed")
        pack_checkpoints(resumed, background=background)
        resumed.train(resume_from_checkpoint=str(tmp_path / run / "checkpoint-2"))
        assert resumed.losses == plain.losses[2:]
        assert_same(resumed.model.state_dict(), plain.model.state_dict())


def test_transformers_keeps_the_best_and_a_loadable_model(tmp_path):
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "save_total_limit": 1,
    }
    settings |= {"metric_for_best_model": "step", "greater_is_better": False}
    plain = trainer_for(llama(0), tmp_path / "plain", **settings)
    plain.train()
    packed = trainer_for(llama(0), tmp_path / "packed", **settings)
    pack_checkpoints(packed, background=True)
    packed.train()
    assert_same(packed.model.state_dict(), plain.model.state_dict())
    assert os.listdir(tmp_path / "packed") == os.listdir(tmp_path / "plain") == ["checkpoint-2"]
    loaded = weightpack.from_pretrained(packed.state.best_model_checkpoint)
    assert_same(loaded.state_dict(), plain.model.state_dict())


def test_transformers_with_a_base(tmp_path):
    llama(0).save_pretrained(tmp_path / "start")
    settings = {"learning_rate": 1e-6, "save_steps": 1, "max_steps": 4}
    first = trainer_for(llama(0), tmp_path / "first", **settings)
    pack_checkpoints(first, base=tmp_path / "start")
    first.train()
    report = weightpack.verify(tmp_path / "first/checkpoint-1/model.safetensors.wpk")
    assert report.stored_bytes < report.bytes / 2
    # The second is a difference from a checkpoint, which is one from the model.
    for run, earlier in ("second", "first/checkpoint-1"), ("third", "second/checkpoint-2"):
        resumed = trainer_for(llama(1), tmp_path / run, **settings)
        pack_checkpoints(resumed, base=tmp_path / earlier, background=True)
        resumed.train(resume_from_checkpoint=str(tmp_path / earlier))
        assert resumed.losses == first.losses[int(earlier[-1]) :]
    # Another run in the first one's folder must not take their base from those.
    other = trainer_for(llama(2), tmp_path / "first", **settings)
    pack_checkpoints(other)
    with pytest.raises(weightpack.ArgumentError, match="is a difference from it"):
        other.train()
    weightpack.verify(tmp_path / "third/checkpoint-4/model.safetensors.wpk")


def test_transformers_never_resumes_with_a_new_optimizer(tmp_path):
    first = trainer_for(llama(0), tmp_path, max_steps=2)
    pack_checkpoints(first)
    first.train()
    unaware = trainer_for(llama(0), tmp_path)
    unaware.create_optimizer_and_scheduler(6)
    with pytest.raises(pickle.UnpicklingError, match=r"call weightpack\.torch\.pack_checkpoints"):
        unaware._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-2"))


@pytest.fixture
def second_save_fails(monkeypatch):
    real, calls = state.write_shares, iter(range(100))

    def write(*arguments):
        if next(calls) == 1:
            raise OSError("the disk is full")
        return real(*arguments)

    monkeypatch.setattr(state, "write_shares", write)


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_transformers_keeps_the_old_checkpoint_until_the_new_is_whole(tmp_path, second_save_fails):
    first = trainer_for(llama(0), tmp_path, save_total_limit=1)
    pack_checkpoints(first, background=True)
    with pytest.raises(OSError, match="disk is full"):
        first.train()
    resumed = trainer_for(llama(1), tmp_path, save_total_limit=1)
    pack_checkpoints(resumed, background=True)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.losses == first.losses[2:]
    assert os.listdir(tmp_path) == ["checkpoint-6"]


def test_transformers_resumes_after_a_save_that_was_interrupted(tmp_path):
    def interrupted(folder):
        if first.state.global_step == 4:
            raise KeyboardInterrupt
        save_rng_state(folder)

    first = trainer_for(llama(0), tmp_path)
    save_rng_state, first._save_rng_state = first._save_rng_state, interrupted
    pack_checkpoints(first)
    with pytest.raises(KeyboardInterrupt):
        first.train()
    resumed = trainer_for(llama(1), tmp_path)
    pack_checkpoints(resumed)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.losses[:2] == first.losses[2:]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_refusals(tmp_path):
    with pytest.raises(ArgumentError, match="no Trainer"):
        pack_checkpoints(llama(0))
    with pytest.raises(ArgumentError, match="would remove this base"):
        pack_checkpoints(trainer_for(llama(0), tmp_path, save_total_limit=2), base=tmp_path / "checkpoint-2")


class Lit(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.losses = llama(seed).train(), []

    def training_step(self, batch, _):
        # Lightning does not save random state.
        torch.manual_seed(self.global_step)
        loss = self.model(batch, labels=batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])]


def fit(model, folder, epochs, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = ModelCheckpoint(folder, "{epoch}", save_last=True)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[saving], devices=1, **quiet)
    if options:
        pack_checkpoints(trainer, **options)
    trainer.fit(model, torch.utils.data.DataLoader(TOKENS[:4], batch_size=2), ckpt_path=resume)
    return model


@pytest.mark.parametrize("first", [{}, {"background": False}, {"background": True}])
def test_lightning_resumes_exactly(tmp_path, first):
    whole = fit(Lit(0), tmp_path / "plain", 4)
    fit(Lit(0), tmp_path / "run", 2, **first)
    resumed = fit(Lit(1), tmp_path / "run", 4, resume="last", background=True)
    assert resumed.losses == whole.losses[4:]
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3.ckpt", "last.ckpt"]
    assert load_state(tmp_path / "run/last.ckpt")["global_step"] == 8
    assert_same(Lit.load_from_checkpoint(tmp_path / "run/epoch=3.ckpt").state_dict(), whole.state_dict())


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_lightning_keeps_the_old_checkpoint_until_the_new_is_whole(tmp_path, second_save_fails):
    trainer = lightning.Trainer(logger=False, devices=1)
    pack_checkpoints(trainer, background=True)
    trainer.strategy.save_checkpoint({"step": 1}, tmp_path / "old.ckpt")
    trainer.strategy.save_checkpoint({"step": 2}, tmp_path / "new.ckpt")

    def replace_old():
        trainer.strategy.remove_checkpoint(tmp_path / "old.ckpt")
        trainer.strategy.checkpoint_io.teardown()

    with pytest.raises(OSError, match="disk is full"):
        replace_old()
    assert load_state(tmp_path / "old.ckpt") == {"step": 1}
