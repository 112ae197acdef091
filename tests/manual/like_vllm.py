"""The part of vLLM's documented interface that docs/guides/rl.md uses, played by transformers and peft."""

from collections import namedtuple
from types import SimpleNamespace

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

LoRARequest = namedtuple("LoRARequest", "lora_name lora_int_id lora_path")
SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, model, **_options):
        self.name = model
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.models = {}  # vLLM too reads an adapter only the first time that it sees its number

    def chat(self, chats, sampling, lora_request):
        if lora_request.lora_int_id not in self.models:
            base = AutoModelForCausalLM.from_pretrained(self.name)
            self.models[lora_request.lora_int_id] = PeftModel.from_pretrained(base, lora_request.lora_path)
        model = self.models[lora_request.lora_int_id]
        outputs = []
        for messages in chats:
            prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            answers = [self._sample(model, prompt, sampling) for _ in range(sampling.n)]
            outputs.append(SimpleNamespace(prompt_token_ids=prompt, outputs=answers))
        return outputs

    def _sample(self, model, prompt, sampling):
        output = model.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=sampling.max_tokens,
            do_sample=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, len(prompt) :].tolist()
        entries = [
            {token: SimpleNamespace(logprob=logits[0].log_softmax(-1)[token].item())}
            for token, logits in zip(ids, output.logits, strict=True)
        ]
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return SimpleNamespace(token_ids=ids, logprobs=entries, text=text)
