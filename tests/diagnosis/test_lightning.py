import copy

import pytest
import torch
from torch import nn

import fastpipe
from fastpipe.diagnosis.measure.lightning import training_step
from tests.diagnosis.loops import batches, diagnose

lightning = pytest.importorskip("lightning")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.layer(batch[0]), batch[1]) * (batch_idx + 1)
        self.log("loss", loss)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.filterwarnings("ignore")
def test_the_step_trains_as_a_trainer_does(tmp_path):
    theirs, lines = Module(), []
    ours = copy.deepcopy(theirs)
    lightning.Trainer(
        max_epochs=1, accelerator="cpu", barebones=True, default_root_dir=tmp_path
    ).fit(theirs, fastpipe.watch(batches(), log=lines.append))
    step = training_step(ours, ours.configure_optimizers()[0][0], torch.device("cpu"))
    for batch in batches():
        step(batch)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert len(lines) == 1
    assert "over 6 batches" in lines[0]


def test_a_module_is_diagnosed_and_comes_back_unchanged(recwarn):
    module = Module()
    before = copy.deepcopy(module.state_dict())
    report = diagnose(batches(), module)
    assert report.measurements.trace.optimizer == "AdamW"
    assert [time.name for time in report.measurements.modules] == ["layer"]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert "log" not in vars(module)
    assert not [warning for warning in recwarn if "self.log" in str(warning.message)]


def test_an_optimizer_that_needs_the_trainer_can_be_passed():
    class Scheduled(Module):
        def configure_optimizers(self):
            return self.trainer.estimated_stepping_batches

    module = Scheduled()
    with pytest.raises(ValueError, match="pass it as optimizer="):
        diagnose(batches(), module)
    report = diagnose(batches(), module, optimizer=torch.optim.SGD(module.parameters(), lr=0))
    assert report.measurements.trace.optimizer == "SGD"


def test_manual_optimization_is_refused():
    module = Module()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="optimises manually"):
        diagnose(batches(), module)


def test_a_plain_module_that_configures_its_optimizers_is_a_step():
    module = nn.Linear(8, 2)
    module.configure_optimizers = print
    assert diagnose([torch.ones(4, 8)], module).measurements.trace.operations == 1


def test_the_optimizer_need_not_come_first():
    module = Module()
    (optimizer,), (scheduler,) = module.configure_optimizers()
    report = diagnose(batches(), module, optimizer=[scheduler, optimizer])
    assert report.measurements.trace.optimizer == "AdamW"
