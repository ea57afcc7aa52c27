"""Token data and the two language models under the real Trainer."""

import math

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from support import write_h5
from support.commands import logged, train
from support.trainers import quiet_trainer

from batchloom import LanguageModelDataModule
from batchloom.models.lstm import LSTM
from batchloom.models.transformer import Transformer

SMALL = {LSTM: {"embedding": 8, "hidden": 16}, Transformer: {"width": 16, "heads": 2, "layers": 1}}
TOKENS = np.random.default_rng(0).integers(0, 7, 241)


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "a.h5", ids=TOKENS, ids_mask=TOKENS % 3 > 0)


def trainer(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return quiet_trainer(callbacks=list(callbacks), enable_checkpointing=saves, num_sanity_val_steps=2, **options)


def model_for(data, kind=LSTM, **options):
    torch.manual_seed(0)
    return kind.for_data(data, **SMALL[kind] | {"sample_length": 0} | options)


class Seen(Callback):
    def __init__(self):
        self.inputs = []

    def on_train_batch_start(self, trainer, model, batch, index):
        self.inputs.append(batch["inputs"].tolist())


class Doubling(Callback):
    def on_train_epoch_end(self, trainer, model):
        trainer.datamodule.seq_len *= 2
        trainer.datamodule.batch_size //= 2


def test_seq_len_and_batch_size_change_between_epochs(path):
    data = LanguageModelDataModule(path, path, seq_len=5, batch_size=8, shuffle=False)
    seen = Seen()
    trainer(seen, Doubling(), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model_for(data), data)
    shapes = (6, 8, 5), (6, 4, 10), (6, 2, 20)
    assert seen.inputs == [batch for shape in shapes for batch in TOKENS[:-1].reshape(shape).tolist()]


@pytest.mark.parametrize("options", [{"offset": "random", "preinputs": True}, {"continuous": True}], ids=str)
def test_a_run_resumes_in_mid_epoch(tmp_path, path, options):
    def run(*callbacks, checkpoint=None):
        data = LanguageModelDataModule(path, 0.2, seq_len=5, batch_size=8, **options)
        seen = Seen()
        trainer(seen, *callbacks, max_epochs=2).fit(model_for(data), data, ckpt_path=checkpoint)
        return seen.inputs

    whole = run(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1))
    assert run(checkpoint=tmp_path / "step=3.ckpt") == whole[3:] != []
    data = LanguageModelDataModule.load_from_checkpoint(tmp_path / "step=3.ckpt")
    assert (data.seq_len, data.vocab_size, data.hparams["vocab_size"]) == (5, 7, None)
    assert LSTM.load_from_checkpoint(tmp_path / "step=3.ckpt").hparams["stateful"] == data.continuous


def validation_loss(model, data):
    return trainer().validate(model, data, verbose=False)[0]["val/loss"]


def test_a_carried_state_is_that_of_one_pass_over_each_lane(path):
    data = LanguageModelDataModule(val=path, seq_len=16, batch_size=2, continuous=True)
    model = model_for(data)
    tokens = torch.from_numpy(TOKENS)
    logits = torch.cat([model(lane[None])[0][0] for lane in tokens[:-1].split(8 * 16)])
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert [validation_loss(model, data) for _ in range(2)] == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize("batch_format", ["shifted", "hf"])
def test_the_loss_is_the_mean_over_unmasked_tokens(path, batch_format):
    data = LanguageModelDataModule(val=path, seq_len=16, batch_size=4, mask=True, batch_format=batch_format)
    model = model_for(data, Transformer)
    tokens = torch.from_numpy(TOKENS)
    logits = model(tokens[:-1].view(15, 16)).flatten(0, 1)
    kept = tokens[1:] % 3 > 0
    expected = torch.nn.functional.cross_entropy(logits[kept], tokens[1:][kept]).item()
    assert validation_loss(model, data) == pytest.approx(expected, rel=1e-6)


def test_the_transformer_sees_neither_ahead_nor_into_other_documents():
    model = Transformer(7, **SMALL[Transformer])
    tokens = torch.from_numpy(TOKENS[None, :7])
    torch.testing.assert_close(model(tokens)[:, :3], model(tokens[:, :3]))
    packed = model(tokens, torch.tensor([[0, 1, 2, 0, 1, 2, 3]]))
    torch.testing.assert_close(packed, torch.cat([model(tokens[:, :3]), model(tokens[:, 3:])], 1))


@pytest.mark.parametrize("kind", [LSTM, Transformer])
def test_a_model_learns_a_text_and_prints_more_of_it(tmp_path, kind, capsys):
    (tmp_path / "a.txt").write_text("abcde" * 200)
    data = LanguageModelDataModule(tmp_path / "a.txt", seq_len=8, batch_size=8)
    trainer(max_epochs=5).fit(model_for(data, kind, lr=0.05, sample_length=20), data)
    assert "abcde" * 3 in capsys.readouterr().out


def test_the_character_experiment_needs_no_download(in_tmp_path, capsys):
    short = ["trainer.max_epochs=1", "trainer.limit_train_batches=25", "model.hidden=32", "model.sample_length=9"]
    assert train("experiment=char_lm", *short, "hydra.job.chdir=true") == 0
    (loss,) = logged("val/loss")
    assert loss < math.log(LanguageModelDataModule("data/python_docs.h5").vocab_size) - 1
    assert "A sample of generated text" in capsys.readouterr().out
