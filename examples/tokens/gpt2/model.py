"""distilgpt2, which gives each token as soon as it has it."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from carpool_server import InvalidInput, TensorSpec


class Model:
    inputs = {
        "text_input": TensorSpec("string", (1,)),
        "max_tokens": TensorSpec("int64", (1,), optional=True),
    }
    outputs = {"text_output": TensorSpec("string", (1,))}

    def __init__(self, name="distilbert/distilgpt2"):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)

    def run(self, text_input, max_tokens=(20,)):
        ids = self.tokenizer.encode(text_input[0])
        if not 0 < len(ids) <= (room := self.model.config.n_positions - max_tokens[0]):
            raise InvalidInput(f"the text has {len(ids)} tokens, and there is room for {room}")
        cache, unsent = None, []  # Local, since other streams run between this one's tokens.
        for _ in range(max_tokens[0]):
            step = self.model(torch.tensor([ids]), past_key_values=cache)
            cache, ids = step.past_key_values, [int(step.logits[0, -1].argmax())]
            if ids == [self.tokenizer.eos_token_id]:
                return
            unsent += ids
            if not (text := self.tokenizer.decode(unsent)).endswith("\ufffd"):  # Half a character.
                unsent = []
                yield {"text_output": [text]}
