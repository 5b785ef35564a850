"""Real exports, at shapes other than the traced one."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import ropekit as rk
from testing import onnx_decoders as decoders
from tests.ort.models import assert_close, census, open_session, run, run_profiled

FAMILIES = ("llama", "qwen3", "gemma3_text")
SHAPES = ((1, 7, 0), (1, 1, 9), (3, 4, 6))  # batch, new tokens, cached tokens
TOLERANCE = {"float32": 2e-5, "float16": 2e-2}
REPLACED = ("Sqrt", "Neg", "ReduceMean", "RotaryEmbedding")


def reference(model, inputs):
    with torch.no_grad():
        results = decoders.Step(model)(*decoders.torch_arguments(inputs))
    return [result.numpy() for result in results]


def check_export(model, path, device, tolerance, shapes=SHAPES):
    dtype, layers = str(model.dtype).removeprefix("torch."), model.config.num_hidden_layers
    output = path.with_name("fused.onnx")
    rewritten = rk.onnx.optimize(path, device=device, output=output)
    counts = census(rewritten)
    assert counts["rope"] == layers
    assert not counts.keys() & REPLACED
    present = {name for node in rewritten.graph.node if node.domain for name in node.output}
    assert present >= set(decoders.cache_names(model.config, "present"))
    assert sum("repetition" in f.what for f in rk.onnx.explain(path).fused) == 2 * layers

    for session in (open_session(output, device), open_session(output, device, library=False)):
        for shape in shapes:
            inputs = decoders.step_inputs(model.config, dtype, *shape)
            inputs["attention_mask"][1:, 0] = 0
            expected = reference(model, inputs)
            results = [y.astype(dtype) for y in run(session, inputs)]
            assert_close(results, expected, tolerance)
    return output


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("route", decoders.ROUTES)
@pytest.mark.parametrize("family", FAMILIES)
def test_torch_exports(family, route, dtype, device, tmp_path):
    layers = 2 if route == "ts17" or (family, dtype) == ("gemma3_text", "float32") else 1
    model = decoders.random_decoder(family, getattr(torch, dtype), num_hidden_layers=layers)
    path = decoders.export(model, route, tmp_path / "model.onnx")
    output = check_export(model, path, device, TOLERANCE[dtype])

    inputs = decoders.step_inputs(model.config, dtype, *SHAPES[0])
    kernels = run_profiled(output, inputs, device)[1]
    ours = [provider for name, provider in kernels if name.startswith("rope")]
    assert ours == [f"{device.upper()}ExecutionProvider"] * layers
    if device == "cuda" and (family, route, dtype) != ("gemma3_text", "dynamo23", "float16"):
        copies = [
            sum("Memcpy" in name for name, _ in ran)
            for ran in (kernels, run_profiled(path, inputs, device)[1])
        ]
        assert copies[0] <= copies[1]


def test_partial_rotation_from_a_packed_projection(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    model = decoders.random_decoder("phi3", rope_parameters=rope)
    check_export(model, decoders.export(model, "ts17", tmp_path / "model.onnx"), "cpu", 2e-5)


def test_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    path = decoders.export(model, "ts17", tmp_path / "model.onnx")
    session = open_session(check_export(model, path, "cpu", 2e-3, SHAPES[1:]))

    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is").input_ids
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0].tolist()
    inputs, tokens = decoders.step_inputs(model.config, "float32", 1, len(prompt), 0), prompt
    inputs["input_ids"] = np.array([prompt])
    while len(tokens) < len(expected):
        logits, *present = session.run(None, inputs)
        tokens = [*tokens, int(logits[0, -1].argmax())]
        inputs = {
            "input_ids": np.array([tokens[-1:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.array([[len(tokens) - 1]]),
            **dict(
                zip(decoders.cache_names(model.config, "past_key_values"), present, strict=True)
            ),
        }
    assert tokens == expected


@pytest.mark.parametrize(("precision", "provider"), [("fp32", "cpu"), ("fp16", "dml")])
@pytest.mark.parametrize("family", FAMILIES)
def test_genai_builder(family, precision, provider, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    model = decoders.random_decoder(family)
    path = decoders.build_with_genai(model, tmp_path, precision, provider)
    before = onnx.load(path, load_external_data=False)
    rewritten = rk.onnx.optimize(path, device="cpu", output=tmp_path / "fused.onnx")
    counts = census(rewritten)
    assert counts["rope"] == (2 if provider == "dml" else 0)
    assert not counts.keys() & {*REPLACED, "Reshape"}
    attention = [
        [node for node in graph.node if node.op_type == "GroupQueryAttention"]
        for graph in (before.graph, rewritten.graph)
    ]
    assert attention[0] == attention[1]

    dtype = "float32" if precision == "fp32" else "float16"
    stock = open_session(path, library=False)
    for library in (True, False):
        session = open_session(tmp_path / "fused.onnx", library=library)
        for shape in [(2, 7, 0), (3, 1, 9)]:
            inputs = decoders.step_inputs(model.config, dtype, *shape)
            assert_close(run(session, inputs), run(stock, inputs), TOLERANCE[dtype])

    # ONNX Runtime's CUDA provider folds a lone norm, or a lone rotation, into the attention node.
    absorbed = [f for f in rk.onnx.explain(path, claim="all").left if "on CUDA" in f.detail]
    assert len(absorbed) == (4 if (family == "llama") == (provider == "dml") else 0)
