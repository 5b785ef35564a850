"""`ropekit generate` and the benchmark, on a small model."""

import pytest
import tokenizers
import transformers

from benchmarks.models import generate as benchmark
from ropekit import _cli, _generate
from tests.decode import models


def test_with_no_model(monkeypatch, capsys):
    monkeypatch.setattr(
        _generate, "QWEN3", models.SMALL | {"model_type": "qwen3", "vocab_size": 256}
    )
    assert _cli.main(["generate", "--tokens", "3"]) == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("stock", "patched", "The first 3 of 3 tokens agree"))
    assert "eager steps" not in output


def test_with_a_saved_model(tmp_path, capsys):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(models.VOCABULARY)})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path)
    models.build("llama").save_pretrained(tmp_path)
    assert _cli.main(["generate", str(tmp_path), "--prompt", "w5", "--tokens", "4"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].count("w") == 5
    for option, value in ("--prompt", ""), ("--tokens", "1"):
        assert _cli.main(["generate", str(tmp_path), option, value]) == 1
        assert f"ropekit: {option}" in capsys.readouterr().err


@pytest.mark.parametrize("top_p", [None, 0.9])
def test_the_benchmarks_contenders_give_the_same_tokens(top_p):
    case, found = benchmark.Case("", 2, 5, top_p), []
    for name in benchmark.STOCK, benchmark.STATIC, benchmark.OURS:
        contender = benchmark.Contender(name, [case], models.build("qwen3"))
        if name == benchmark.OURS:
            benchmark.hf.patch(contender.model)
        found.append(contender.generate(case, 6).tolist())
    assert found[0] == found[1] == found[2]
