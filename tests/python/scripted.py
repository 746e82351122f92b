"""A model whose replies the tests know: each token fixes the next, by the weights' construction."""

import json
from itertools import pairwise

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from support import END, make_model

# A reply follows the last token of the prompt: the user's last letter, or "=" after the tools' replies.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}Use <tool_call>.\n"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}[{{ m.content }}]={% else %}{{ m.content }}{% endif %}"
    "{% if m.role == 'assistant' %}{{ m.tool_calls | tojson if m.tool_calls }}<|endoftext|>{% endif %}"
    "{% endfor %}"
)
_ADD = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
SCRIPT = {
    "A": ["<tool_", f"call>{_ADD}", "</tool_call>"],
    "T": ["Two.", f"\n<tool_call>{_ADD}</tool_call>", f"\n<tool_call>\n{_ADD}\n</tool_call>"],
    "F": ['<tool_call>{"name": "fail", "arguments": {}}</tool_call>'],
    "U": ['<tool_call>{"name": "unknown"}</tool_call>'],
    "M": ['<tool_call>{"name": }</tool_call>'],
    "S": ["one ", "two EN", "D three", " four"],
    "=": ["3"],
    ".": ["Y"],
}


def scripted_model(folder):
    pieces = [piece for reply in SCRIPT.values() for piece in reply if len(piece) > 1]
    make_model(folder, vocab_size=END + 1 + len(pieces), tie_word_embeddings=False)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)

    # No merge leads to the pieces, so their text would never be encoded as the model draws it.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    spelled = str.maketrans({" ": "\u0120", "\n": "\u010a"})
    vocabulary |= {"<|endoftext|>": END} | {p.translate(spelled): n for n, p in enumerate(pieces, END + 1)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    with safe_open(folder / "model.safetensors", "np") as file:
        tensors = {
            name: np.zeros(file.get_slice(name).get_shape(), np.float32) for name in file.offset_keys()
        }
    tensors["model.norm.weight"] += 1
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = head[END, 0] = 1
    axis = 0
    for start, reply in SCRIPT.items():
        tokens = [vocabulary[piece.translate(spelled)] for piece in (start, *reply)]
        for token, following in pairwise(tokens):
            axis += 1
            embedding[token, [0, axis]] = 0, 1
            head[following, axis] = 1
    save_file(tensors, folder / "model.safetensors")
    return folder
