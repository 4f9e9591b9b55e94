import pytest
import torch
from support import batches, same_state, small_net
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from netcarve import InputError, OutOfMemory
from netcarve.engine import Checkpoints, Events, create_supervised_trainer


class Crash(Exception):
    pass


def train(folder, crash_at=None, own_generator=False, every_seconds=0, prepare=lambda model: None):
    torch.manual_seed(0)
    model = small_net(dropout=0.2)
    prepare(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=9)
    trainer = create_supervised_trainer(
        model, optimizer, F.cross_entropy, schedule=schedule, gradient_accumulation_steps=2
    )
    generator = torch.Generator().manual_seed(1) if own_generator else None
    loader = DataLoader(TensorDataset(*batches(1, 20)[0]), 4, shuffle=True, generator=generator)
    Checkpoints(folder, every_seconds).attach(trainer, model=model, optimizer=optimizer)

    @trainer.on(Events.ITERATION_STARTED(once=crash_at or 99))
    def crash():
        raise Crash

    assert trainer.run(loader, max_epochs=3).iteration == 15
    return model


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("crash_at", [2, 6, 7, 9, 15])
def test_resume_is_exact_with_a_shuffling_loader(crash_at, own_generator):
    with pytest.raises(Crash):
        train("broken", crash_at, own_generator)
    same_state(train("broken", own_generator=own_generator), train("whole", own_generator=own_generator))


def test_running_out_of_memory_leaves_a_checkpoint():
    calls = []

    def fill_up(*_):
        calls.append(1)
        if len(calls) > 7:
            raise MemoryError

    with pytest.raises(OutOfMemory):
        train("run", every_seconds=999, prepare=lambda model: model.register_forward_pre_hook(fill_up))
    assert Checkpoints("run").load()["parts"]["engine"]["iteration"] == 7


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:9000] + b"x" + b[9001:]])
def test_a_torn_checkpoint_falls_back_to_the_one_before(damage, tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path)
    for step in range(4):
        checkpoints.save({"step": step, "weights": torch.zeros(5000)})
    older, newest = sorted(tmp_path.iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    assert checkpoints.load()["step"] == 2 and "damaged" in caplog.text
    checkpoints.save({"step": 3})
    assert older.exists() and not newest.exists()


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    torch.save({"format": 2}, tmp_path / "checkpoint-00000001.pt")
    with pytest.raises(InputError, match="Upgrade"):
        Checkpoints(tmp_path).load()
