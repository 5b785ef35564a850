import copy

import pytest
import torch
import transformers

import ropekit as rk
from ropekit.hf import _decode
from tests.hf import families

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain in one sentence why the sky is blue.",
    "Count from one to ten.",
]


@pytest.fixture(scope="module")
def loaded():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    return model, tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )


@pytest.mark.parametrize("graphs", [False, True])
def test_greedy_text_is_the_same(loaded, device, graphs, monkeypatch):
    monkeypatch.setattr(_decode, "DEVICES", {device})
    model, batch = copy.deepcopy(loaded[0]).to(device), loaded[1].to(device)
    expected = model.generate(**batch, max_new_tokens=24, do_sample=False)
    report = rk.hf.patch(model, graphs=graphs)
    with families.counting() as counts:
        actual = model.generate(**batch, max_new_tokens=24, do_sample=False)
    assert torch.equal(actual, expected)
    assert any(each.kind == "decode step" for each in report.replaced) == graphs
    eager_steps = 1 if graphs else 24  # a replay makes no call from Python
    assert counts["rotation"] >= eager_steps * 30
    assert not report.left + report.fallbacks


def test_the_loss_curve_is_the_same(loaded, device):
    ids = loaded[1].input_ids[:2, -16:].to(device)

    def fine_tune(patched):
        model = copy.deepcopy(loaded[0]).to(device).train()
        if patched:
            rk.hf.patch(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
        for _ in range(6):
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    stock, patched = list(fine_tune(False)), list(fine_tune(True))
    print(stock, patched, sep="\n")
    assert stock[-1] < 0.8 * stock[0]
    assert patched == pytest.approx(stock, rel=1e-4)
