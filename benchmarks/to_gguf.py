"""Convert an export to GGUF with llama.cpp's own converter, and compare its greedy text with transformers'.

python -m benchmarks.to_gguf runs/sft/model --converter llama.cpp/convert_hf_to_gguf.py --completion llama-completion
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import DATA, run_command

NEW_TOKENS = 48


def llama_cpp_text(completion, gguf, prompt):
    """Greedy text, with a float32 cache as transformers has."""
    options = f"-n {NEW_TOKENS} -c 512 -t 1 --temp 0 -ctk f32 -ctv f32 -fa off -no-cnv --no-display-prompt --no-escape"
    printed = run_command([completion, "-m", str(gguf), "-p", prompt, *options.split()])
    return printed.strip().removesuffix("[end of text]").strip()


def transformers_text(model, tokenizer, prompt):
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="an exported folder")
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--completion", default="llama-completion", help="llama.cpp's program of that name")
    parser.add_argument("--prompts", type=int, default=4, help="how many of GSM8K's test questions to ask")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    same = 0
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        convert = [sys.executable, str(options.converter.absolute()), str(options.model.absolute())]
        run_command([*convert, "--outfile", str(gguf), "--outtype", "f32"])
        for line in (DATA / "sft/gsm8k_test.jsonl").read_text().splitlines()[: options.prompts]:
            question = [{"role": "user", "content": json.loads(line)["question"]}]
            prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
            expected = transformers_text(model, tokenizer, prompt)
            text = llama_cpp_text(options.completion, gguf, prompt)
            same += text == expected
            print(f"transformers: {expected!r}\nllama.cpp:    {text!r}")
    print(f"{same} of {options.prompts} texts are the same.")
    sys.exit(0 if same == options.prompts else 1)


if __name__ == "__main__":
    main()
