"""lm-evaluation-harness itself, from an environment of its own that `make test-slow` creates."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from mdha.export import export
from tests.export.decoder import families
from tests.runtime.server.conftest import serving
from tests.support.tokenizers import merged_bytes

PYTHON = os.environ.get("LM_EVAL_PYTHON", Path(sys.prefix, "lm-eval", "bin", "python"))
QUESTIONS = [
    {"question": "The sky is", "choices": ["blue", "green é", "a漢"], "answer": 0},
    {"question": "Two and two make", "choices": ["five", "four", "fourteen"], "answer": 1},
    {"question": "A", "choices": ["", "b", "c"], "answer": 2},
]
TASK = """
task: questions
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.mark.slow
def test_a_log_likelihood_task_gets_transformers_numbers(tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=merged_bytes(), eos_token="<s>")
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "eos_token_id": 0, "tie_word_embeddings": False}
    model, space = families.tiny("gpt2", **sizes), tokenizer.encode(" ")[0]
    with torch.no_grad():  # So that the empty choice, a lone space, is the greedy one.
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[space, 0] = 0, 1, 15
    export(model, tmp_path / "model", tokenizer=tokenizer)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    (tmp_path / "questions.yaml").write_text(TASK)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "*"}
    with serving(tmp_path / "model") as server:
        arguments = f"model=model,base_url={server.url}/v1/completions,tokenizer=tokenizer,max_length=48"
        command = [PYTHON, "-I", "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
        command += ["--tasks", "questions.yaml", "--batch_size", "4", "--log_samples", "--output_path", "results"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True, timeout=900
        )
    assert done.returncode == 0, done.stderr[-3000:]

    (samples,), greedy = tmp_path.glob("results/*/samples_*.jsonl"), []
    for sample in map(json.loads, samples.read_text("utf-8").splitlines()):
        question, start = sample["doc"]["question"], len(tokenizer.encode(sample["doc"]["question"]))
        for choice, (found, is_greedy) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            tokens = torch.tensor(tokenizer.encode(f"{question} {choice}"))
            with torch.no_grad():
                logprobs = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
            assert float(found) == pytest.approx(logprobs.gather(1, tokens[start:, None]).sum().item(), abs=1e-3)
            greedy.append(bool((logprobs.argmax(-1) == tokens[start:]).all()))
            assert is_greedy == str(greedy[-1])
    assert len(greedy) == 9 and any(greedy) and not all(greedy)
