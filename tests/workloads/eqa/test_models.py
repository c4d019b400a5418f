import pytest
import torch
from torch.nn import functional as F

from hogwild.workloads.eqa.models import AttentionModel, FrameEncoder, QuestionModel
from tests.workloads.eqa import upstream

QUESTIONS = torch.tensor(upstream.QUESTIONS)


def linear(state, name, inputs):
    return F.linear(inputs, state[f"{name}.weight"], state[f"{name}.bias"])


def encode(state, prefix, question):
    """One question, a word at a time, with no padding in sight."""
    hidden, cells = [torch.zeros(64)] * 2, [torch.zeros(64)] * 2
    for word in question[question != 0]:
        below = state[f"{prefix}.embed.weight"][word]
        for n in range(2):
            gates = sum(
                F.linear(
                    inputs, state[f"{prefix}.rnn.weight_{side}_l{n}"], state[f"{prefix}.rnn.bias_{side}_l{n}"]
                )
                for side, inputs in [("ih", below), ("hh", hidden[n])]
            )
            enter, forget, candidate, leave = gates.chunk(4)
            cells[n] = forget.sigmoid() * cells[n] + enter.sigmoid() * candidate.tanh()
            below = hidden[n] = leave.sigmoid() * cells[n].tanh()
    return below


def classify(state, inputs):
    return linear(state, "classifier.4", linear(state, "classifier.1", inputs).relu())


def loaded(model, state):
    model.load_state_dict(state)  # Strictly: the same keys, and the same shapes.
    return model.eval()


def test_the_question_model_is_upstreams():
    state = upstream.model_state("ques")
    model = loaded(QuestionModel(9, 3), state)
    assert sum(p.numel() for p in model.parameters()) == 70_720 + 64 * 9 + 65 * 3
    expected = torch.stack([classify(state, encode(state, "rnn", question)) for question in QUESTIONS])
    torch.testing.assert_close(model(QUESTIONS), expected)


def test_the_attention_model_is_upstreams():
    state = upstream.model_state("ques,image", dead_heads=False)
    model = loaded(AttentionModel(9, 3, FrameEncoder().freeze()), state)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 284_033 + 64 * 9 + 65 * 3
    assert sum(p.numel() for p in model.cnn.parameters()) == 42_464

    frames = (torch.rand(3, 3, 224, 224) * torch.tensor([20, 120, 255]).view(3, 1, 1, 1)).byte()
    maps = frames / 255
    for block in [f"cnn.conv_block{n}" for n in range(1, 5)]:
        maps = F.conv2d(maps, state[f"{block}.0.weight"], state[f"{block}.0.bias"])
        norm = [state[f"{block}.1.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        maps = F.max_pool2d(F.batch_norm(maps, *norm).relu(), 2)
    views = linear(state, "cnn_fc_layer.0", maps.reshape(3, 3200)).relu()
    question = encode(state, "q_rnn", QUESTIONS[0])
    both = torch.cat(
        [linear(state, "ques_tr.0", question).expand(3, 64), linear(state, "img_tr.0", views)], 1
    )
    weights = linear(state, "att.2", both.tanh())[:, 0].softmax(0)
    expected = classify(state, weights @ views * question)[None], weights[None]
    for inputs in [frames, frames / 255, model.cnn(frames)]:
        torch.testing.assert_close(model(inputs[None], QUESTIONS[:1]), expected)


def test_padding_gets_no_attention_and_changes_nothing_in_training():
    model = AttentionModel(9, 3, FrameEncoder(20, 20), dropout=0)
    frames = torch.rand(2, 4, 3, 20, 20)
    logits, weights = model(frames, QUESTIONS[:2], torch.tensor([[False, True, True, True]] * 2))
    torch.testing.assert_close((logits, weights[:, 1:]), model(frames[:, 1:], QUESTIONS[:2]))
    assert (weights[:, 0] == 0).all()


@pytest.mark.parametrize("size", [(1, 9), (16, 16), (24, 33), (75, 200), (76, 76), (96, 128), (256, 256)])
def test_frames_of_any_size_train_even_one_at_a_time(size):
    cnn = FrameEncoder(*size)
    assert cnn(torch.rand(1, 3, *size)).shape == (1, cnn.features)


def test_a_frozen_cnn_stays_in_eval_mode():
    model = AttentionModel(9, 3, FrameEncoder(16, 16).freeze()).train()
    before = {key: value.clone() for key, value in model.cnn.state_dict().items()}
    model(torch.rand(3, 2, 3, 16, 16), QUESTIONS)[0].sum().backward()
    torch.testing.assert_close(dict(model.cnn.state_dict()), before)
    assert model.classifier.training and all(p.grad is None for p in model.cnn.parameters())


@pytest.mark.gpu
def test_a_gpu_gives_the_same_answers():
    model = AttentionModel(9, 3, FrameEncoder(16, 16)).eval()
    inputs = (255 * torch.rand(3, 2, 3, 16, 16)).byte(), QUESTIONS, torch.tensor([[False, True]] * 3)
    expected = model(*inputs)
    on_gpu = model.cuda()(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(on_gpu, expected, check_device=False, atol=1e-3, rtol=1e-3)
