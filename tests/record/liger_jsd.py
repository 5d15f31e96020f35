"""Writes tests/data/liger_jsd.json. It needs PyTorch and liger-kernel, and no GPU."""

import importlib.metadata
import json
from pathlib import Path

import numpy as np
import torch
from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

LABELS, VOCAB, TEMPERATURE = [3, -100, 0, 10, 7, 7], 11, 1.5
rng = np.random.default_rng(0)


def model(width):
    """Hidden states, a head of `[width, VOCAB]` and its bias."""
    shapes = (len(LABELS), width), (width, VOCAB), VOCAB
    return [rng.normal(size=shape).round(2).tolist() for shape in shapes]


def case(student, teacher, beta):
    ours, theirs = (
        [torch.tensor(x, requires_grad=True) for x in student],
        map(torch.tensor, teacher),
    )
    (hidden, head, bias), (their_hidden, their_head, their_bias) = ours, theirs
    loss = LigerFusedLinearJSDLoss(0.25, 0.75, beta, temperature=TEMPERATURE, compiled=False)(
        hidden, head.T, their_hidden, their_head.T, torch.tensor(LABELS), bias, their_bias
    )
    loss.backward()
    gradients = [x.grad.double().numpy().round(8).tolist() for x in ours]
    return {"beta": beta, "loss": loss.item(), "gradients": gradients}


student, teacher = model(3), model(4)
record = {
    "liger-kernel": importlib.metadata.version("liger-kernel"),
    "labels": LABELS,
    "temperature": TEMPERATURE,
    "student": student,
    "teacher": teacher,
    "cases": [case(student, teacher, beta) for beta in (0.0, 0.3, 1.0)],
}
(Path(__file__).parents[1] / "data" / "liger_jsd.json").write_text(json.dumps(record) + "\n")
