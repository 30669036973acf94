"""Texts to MiniLM's inputs, padded to the longest text of the request."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

from carpool_server import InvalidInput, TensorSpec

TOKENS = TensorSpec("int64", (None, None))


class Model:
    inputs = {"text": TensorSpec("string", (None,)), "max_tokens": TensorSpec("int64", ())}
    outputs = {"input_ids": TOKENS, "attention_mask": TOKENS, "token_type_ids": TOKENS}

    def __init__(self, repository: str = "Xenova/all-MiniLM-L6-v2"):
        file = hf_hub_download(repository, "tokenizer.json")
        self.tokenizer = Tokenizer.from_file(file).compile()

    def run(self, text, max_tokens):
        if not text.size:
            raise InvalidInput("there are no texts")
        encoded = self.tokenizer.encode_batch(
            text.tolist(), padding=Padding(), truncation=Truncation(int(max_tokens))
        )
        return {
            "input_ids": np.array([one.ids for one in encoded]),
            "attention_mask": np.array([one.attention_mask for one in encoded]),
            "token_type_ids": np.array([one.type_ids for one in encoded]),
        }
