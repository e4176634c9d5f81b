import math

import torch
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot.methods.lstm import log_and_sign
from tests.helpers import double, flat, meta_gradient

EPISODE = double(datamodules.Sinusoid().episode("val", 0))


def test_preprocessing_follows_the_papers_two_cases():
    x = torch.tensor([math.e**2, -1.0, math.exp(-11), 0.0])
    assert_close(log_and_sign(x), torch.tensor([[0.2, 0, -1, -1], [1, -1, math.exp(-1), 0]]))


def test_with_the_forget_gate_at_one_and_the_input_gate_at_alpha_it_is_sgd():
    learner = fewshot.LSTMMetaLearner(fewshot.MLP(1, 1), inner_lr=0.01, forget_bias=50).double()
    nn.init.zeros_(learner.gates.weight)
    nn.init.zeros_(learner.gate_recurrence)
    sgd = fewshot.FOMAML(learner.network, inner_steps=5, inner_lr=learner.gates.bias[1].sigmoid().item())
    assert_close(learner.adapt(*EPISODE[:2])(EPISODE.query_x), sgd.adapt(*EPISODE[:2])(EPISODE.query_x))
    assert_close(learner.traces(*EPISODE[:2]).popitem()[1], torch.full((5, 3), 0.01).double())


def test_it_equals_the_papers_equations_on_torchs_lstm_cell_with_constant_gradients():
    learner = fewshot.LSTMMetaLearner(nn.Linear(1, 1), inner_steps=3, hidden=5).double()
    for weight in (*learner.cell.parameters(), learner.gates.weight, learner.gate_recurrence):
        nn.init.normal_(weight, std=0.3)
    # Torch orders its gates input, forget, candidate, output.
    order = torch.arange(20).view(4, 5)[[0, 1, 3, 2]].flatten()
    weight, bias = learner.cell.weight[order], learner.cell.bias[order]

    def loss(theta, x, y):
        return (theta[0] * x + theta[1] - y).square().mean()

    theta = torch.cat([w.flatten() for w in learner.network.parameters()])
    state, gates = [torch.zeros(2, 5).double()] * 2, torch.zeros(2, 2).double()
    for _ in range(3):
        gradient, value = torch.func.grad_and_value(loss)(theta.detach(), *EPISODE[:2])
        inputs = torch.cat([log_and_sign(gradient), log_and_sign(value.expand(2))]).T
        state = torch.lstm_cell(inputs, state, weight[:, :4], weight[:, 4:], bias, torch.zeros_like(bias))
        gates = learner.gates(torch.cat([state[0], theta[:, None]], 1)) + learner.gate_recurrence * gates
        theta = gates[:, 0].sigmoid() * theta - gates[:, 1].sigmoid() * gradient
    expected = torch.autograd.grad(loss(theta, *EPISODE[2:]), list(learner.parameters()))
    assert_close(meta_gradient(learner, EPISODE), flat(expected))
