"""What only a real card can show."""

import copy

import pytest
import torch
from support import batches, same_state, sgd, small_net, weights
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve.engine import Events, create_supervised_trainer, plan_memory
from netcarve.job.supervisor import RunSupervisor
from netcarve.training.muon import Muon

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


def test_auto_searches_on_the_card_and_resumes_bit_for_bit(shapes_npz, quick, monkeypatch):
    options, pause, before = quick | {"device": "auto"}, RunSupervisor.pause, torch.cuda.get_rng_state()
    run = netcarve.search(shapes_npz, out="whole", **options)
    assert run.accuracy["test"] > 0.9 and '"device": "cuda:' in (run.path / "settings.json").read_text()
    assert torch.equal(torch.cuda.get_rng_state(), before)

    def stop_twice(self):
        if self.pipeline.step in (3, 30):
            self.stop.set()
        pause(self)

    monkeypatch.setattr(RunSupervisor, "pause", stop_twice)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            netcarve.search(shapes_npz, out="broken", resume="auto", **options)
    assert weights(netcarve.resume("broken", progress=False).path) == weights("whole")


def test_cuda_itself_sees_no_wait_in_a_step(device):
    trainer = create_supervised_trainer(model := small_net().to(device), Muon(model), F.cross_entropy, amp_mode="amp")
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: torch.cuda.set_sync_debug_mode("error"))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert trainer.run([(x.to(device), y.to(device)) for x, y in batches()]).output.isfinite()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def deep_net():
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1), nn.Tanh()) for _ in range(8))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_a_real_cuda_out_of_memory_is_survived(device, caplog):
    reference = copy.deepcopy(model := deep_net())
    data = [(torch.randn(128, 8, 128, 128), torch.randint(8, (128,)))]
    create_supervised_trainer(reference, sgd(reference), F.cross_entropy, device).run(data)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 400e6  # a whole step takes 1.3 GB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        create_supervised_trainer(model, sgd(model), F.cross_entropy, device).run(data)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "recomputed" in caplog.text and "in pieces" in caplog.text
    same_state(model, reference, atol=1e-5, rtol=1e-4)


def test_the_plan_bounds_the_peak(device):
    model, data = deep_net().to(device), (torch.randn(256, 8, 128, 128), torch.randint(8, (256,)))
    plan = plan_memory(model, data, 256, "1GB", F.cross_entropy)
    torch.cuda.reset_peak_memory_stats()
    create_supervised_trainer(
        model, sgd(model), F.cross_entropy, micro_batch=plan.micro_batch, recompute=plan.recompute
    ).run([data] * 2)
    assert plan.micro_batch < 256 and torch.cuda.max_memory_allocated() <= 1e9


def test_doctor_proves_the_card():
    assert netcarve.doctor(check=True, quick=True, device="cuda", progress=False)["passed"]
