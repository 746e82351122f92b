import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers
from support import write_byte_fallback_tokenizer

from halfbyte._data import DataSettings, load_dataset, tokenize
from halfbyte._demo.model import write_description
from halfbyte._errors import InputError
from halfbyte._hub import resolve_model
from halfbyte._text import PromptTooLong, Tokenizer

SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
BOS, START, END, END_OF_TEXT = range(4)
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
USER = {"role": "user", "content": "Add 1 and 22."}
CALL = {"type": "function", "id": "call00001", "function": {"name": "add", "arguments": {"b": 22, "a": 1}}}
TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds <two> naïve numbers",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "One"}}},
    },
}


def tiny(folder, template=CHATML, **config):
    """A tokenizer of single characters and "ab", which adds BOS itself."""
    pieces = [*SPECIAL, "\n", *map(chr, range(32, 127)), "ab"]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")])
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(SPECIAL)
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    config |= {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, END_OF_TEXT]}))
    return Tokenizer.load(folder)


def shown(tokenizer, prompt, **options):
    return tokenizer.decode(tokenizer.encode_prompt(prompt, **options), skip_special=False)


def test_text_becomes_a_user_turn_with_one_bos(tmp_path):
    assert shown(tiny(tmp_path), "Hi", system="Be brief", template_args={"opening": "So"}) == (
        "<s><|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nSo"
    )


def test_a_chats_own_system_message_wins(tmp_path):
    text = shown(tiny(tmp_path), [{"role": "system", "content": "Own"}, USER], system="Default")
    assert "Own" in text and "Default" not in text


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi", [{"role": "user", "content": "Hi"}]])
def test_without_a_template_the_tokenizer_adds_the_one_bos(tmp_path, prompt):
    assert shown(tiny(tmp_path, template=None), prompt) == "<s>Hi"
    assert shown(tiny(tmp_path).without_chat_template(), prompt) == "<s>Hi"


def test_a_final_assistant_message_is_continued(tmp_path):
    text = shown(tiny(tmp_path), [USER, {"role": "assistant", "content": "It is"}])
    assert text.endswith("22.<|im_end|>\n<|im_start|>assistant\nIt is")


def test_a_batch_keeps_its_order_and_passes_ids_through(tmp_path):
    tokenizer = tiny(tmp_path)
    expected = [tokenizer.encode_prompt("x"), [7, 8], tokenizer.encode_prompt([USER])]
    assert tokenizer.encode_prompts(["x", (7, 8), [USER]]) == expected


def test_a_tool_turn_extends_the_models_own_tokens(tmp_path):
    tokenizer = tiny(tmp_path)
    emitted = [*tokenizer.encode("a"), *tokenizer.encode("b"), END]
    assert tokenizer.encode("ab<|im_end|>") != emitted  # Encoding the text again would merge the two.
    result = {"role": "tool", "content": "23"}

    turn = tokenizer.encode_turn([result], last_token=END)

    assert turn[0] == tokenizer.encode("\n")[0] and BOS not in turn
    whole = tokenizer.decode(tokenizer.encode_prompt([USER]) + emitted + turn, skip_special=False)
    assert whole == shown(tokenizer, [USER, {"role": "assistant", "content": "ab"}, result])


def test_a_turn_is_closed_once(tmp_path):
    tokenizer = tiny(tmp_path)
    closed = tokenizer.encode_turn([USER], last_token=END)
    assert tokenizer.encode_turn([USER], last_token=END_OF_TEXT) == closed
    assert tokenizer.encode_turn([USER], last_token=tokenizer.encode("a")[0]) == [END, *closed]


def test_padding_rows_decode_to_nothing(tmp_path):
    tokenizer = tiny(tmp_path)
    assert tokenizer.decode([*tokenizer.encode("ok"), tokenizer.size, 2**40, -1, END]) == "ok"
    assert tokenizer.decode([tokenizer.size - 1]) == "ab"
    assert tokenizer.eos_token_ids == (END, END_OF_TEXT)


def test_an_end_token_may_be_written_as_a_float(tmp_path):
    tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": float(END_OF_TEXT)}))
    assert Tokenizer(tmp_path).eos_token_ids == (END, END_OF_TEXT)


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_the_tokens_bytes_add_up_to_the_text(tmp_path, is_byte_level):
    (write_description if is_byte_level else write_byte_fallback_tokenizer)(tmp_path)
    tokenizer, text = Tokenizer(tmp_path), "a a  \xad\xa0é 日本\n🙂"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_a_cut_character_takes_no_other_with_it(tmp_path):
    write_byte_fallback_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("añ€🚀")
    assert tokenizer.decode(ids[:-1]) == "añ€\ufffd"
    assert tokenizer.decode(ids[2:]) == "\ufffd€🚀"


def test_a_prompt_far_beyond_the_limit_is_never_tokenized_whole(tmp_path, monkeypatch):
    tokenizer = tiny(tmp_path, template=None)
    fitting = "ab" * 40_000
    assert len(tokenizer.limited_to(40_001).encode_prompt(fitting)) == 40_001

    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    with pytest.raises(PromptTooLong, match="3,900,000 characters, far beyond the context of 4,096"):
        tokenizer.limited_to(4096).encode_prompt("x" * 3_900_000)
    assert 0 < sum(lengths) < 100_000

    settings = DataSettings(["xy", "x" * 3_900_000])
    with pytest.raises(InputError, match=r"row 2: .* set data\.max_prompt_tokens"):
        tokenize(load_dataset(settings), tokenizer.limited_to(4096), settings)
    kept = tokenize(load_dataset(settings), tokenizer, DataSettings(max_prompt_tokens=10))
    assert [row.origin for row in kept.rows] == ["row 1"] and "1 prompt over 10" in kept.notes[0]


def test_only_the_start_of_a_text_to_audit_is_tokenized(tiny_model):
    tokenizer = Tokenizer(tiny_model).limited_to(100).cutting_after(128)
    ids = tokenizer.encode_prompt("ab" * 10**6)
    assert ids[:128] == tokenizer.encode("ab" * 64) and len(ids) < 10**5


def test_text_parts_give_the_prompt_of_one_string(tmp_path):
    tokenizer, parts = tiny(tmp_path), [{"type": "text", "text": "Go on."}, {"type": "text", "text": ""}]
    assert tokenizer.encode_prompt([{"role": "user", "content": parts}]) == tokenizer.encode_prompt("Go on.")
    with pytest.raises(InputError, match="must be text"):
        tokenizer.encode_prompt([{"role": "user", "content": [*parts, {"type": "image", "text": ""}]}])


@pytest.mark.parametrize(
    ("chat", "arguments"), [([{**USER, "role": "\ud83d"}], {}), ([USER], {"opening": "\ud83d"})]
)
def test_half_a_surrogate_pair_is_refused_wherever_it_stands(tmp_path, chat, arguments):
    with pytest.raises(InputError, match="surrogate"):
        tiny(tmp_path).encode_prompt(chat, template_args=arguments)


def test_openais_spellings_reach_a_template_as_it_expects_them(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}{{ m.get('tool_calls', 0) | tojson }}{% endfor %}"
    )
    tokenizer = tiny(tmp_path, template)
    quoted = {**CALL, "function": {"name": "add", "arguments": '{"b":22,"a":1}'}}
    chats = [
        [{"role": role, "content": "Rules"}, {"role": "assistant", "tool_calls": [call]}, USER]
        for role, call in [("developer", quoted), ("system", CALL)]
    ]
    assert shown(tokenizer, chats[0], system="Default") == shown(tokenizer, chats[1])


USERS_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}\nReply:"
CALLING = {"role": "assistant", "tool_calls": [CALL]}


@pytest.mark.parametrize(
    ("template", "prompt", "arguments", "warning"),
    [
        (CHATML, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", {}, "formatted already"),
        (CHATML, "[INST] Hi [/INST]", {}, "formatted already"),
        (USERS_ONLY, "Hi\nReply: ", {}, "formatted already"),
        (CHATML, "Hi", {"tools": [TOOL]}, "leaves the tools out"),
        (CHATML, "Hi", {"documents": [{"text": "A"}]}, "leaves the documents out"),
        (CHATML, [USER, CALLING, USER], {}, "leaves tool calls out"),
        (USERS_ONLY, [{"role": "system", "content": "1"}, USER], {}, 'text of a "system" message'),
        (USERS_ONLY, [USER, {"role": "tool", "content": "22"}], {}, 'text of a "tool" message'),
        (None, "Hi", {"tools": [TOOL]}, "tools are left out"),
        (None, [USER, CALLING, USER], {}, "tool calls are left out"),
    ],
)
def test_nothing_drops_out_of_a_prompt_unsaid(tmp_path, caplog, template, prompt, arguments, warning):
    tiny(tmp_path, template).encode_prompts([prompt] * 2, template_args=arguments)
    assert len(caplog.messages) == 1 and warning in caplog.messages[0]


def test_a_reply_that_the_template_drops_from_an_episode_is_said(tmp_path, caplog):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    tiny(tmp_path, template).encode_turn([{"role": "tool", "content": "23"}], last_token=END)
    assert 'text of a "tool" message' in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"additional_special_tokens": ["<|critic|>", "<|b|>"]}},
        {"tokenizer_config": {"extra_special_tokens": ["<|b|>"], "pad_token": "<|critic|>"}},
        {"tokenizer_config": {"extra_special_tokens": {"critic_token": "<|critic|>"}, "b_token": "<|b|>"}},
        {"tokenizer_config": {"pad_token": "<|b|>", "unk_token": "<|critic|>", "sep_token": "y"}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"special_tokens_map": {"additional_special_tokens": ["<|critic|>"]}},
        {"special_tokens_map": {"pad_token": {"content": "<|critic|>", "lstrip": True}}},
        {"special_tokens_map": {"pad_token": "<|b|>"}, "tokenizer_config": {"pad_token": "<|critic|>"}},
        {"special_tokens_map": {"pad_token": "<|b|>"}, "tokenizer_config": {"added_tokens_decoder": {}}},
        {"added_tokens": {"<|critic|>": 102, "<|b|>": 101}, "tokenizer_config": {"pad_token": "<|b|>"}},
        {"tokenizer_config": {"added_tokens_decoder": {"2": {"content": "<|im_end|>", "rstrip": True}}}},
    ],
)
def test_the_files_beside_a_tokenizer_give_the_ids_of_transformers(tmp_path, files):
    tiny(tmp_path)
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    ours, text = Tokenizer(tmp_path), "xy <|critic|> ab<|b|><|im_end|>  z"
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = theirs.encode(text, add_special_tokens=False)
    assert (ours.encode(text), ours.size) == (ids, len(theirs))
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    size = tiny(tmp_path).size
    tokenizer = tiny(tmp_path, added_tokens_decoder={str(size): {"content": "<call>", "special": False}})
    assert (tokenizer.encode("<call>"), tokenizer.size) == ([size], size + 1)


def test_templates_are_chosen_by_name_and_files_win(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    assert shown(tiny(tmp_path, named), "x", template_args={"tools": [TOOL]}) == "tools"
    assert shown(tiny(tmp_path, named), "x") == "plain"
    (tmp_path / "chat_template.jinja").write_text("{% generation %}file{% endgeneration %}")
    assert shown(tiny(tmp_path, named), "x") == "file"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        tiny(tmp_path, template).encode_prompt("x")


def test_no_message_is_lost_to_its_role(tmp_path):
    template = "{% for m in messages if m.role in ('user', 'ipython') %}{{ m.content }}{% endfor %}"
    picky = tiny(tmp_path, template)
    assert shown(picky, [{"role": " User", "content": "a"}, {"role": "ipython", "content": "b"}]) == "ab"
    with pytest.raises(InputError, match="leaves out a message with the role 'human'"):
        picky.encode_prompt([{"role": "human", "content": "Hello"}])


def test_missing_and_damaged_tokenizers(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(InputError, match="save_pretrained"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="is not a tokenizer"):
        Tokenizer.load(tmp_path)


def test_long_prompts_are_left_out_and_reported(tmp_path):
    settings = DataSettings(["xy", "x" * 9, [5, 6, 7]], max_prompt_tokens=3, use_chat_template=False)
    kept = tokenize(load_dataset(settings), tiny(tmp_path), settings)
    assert [row.origin for row in kept.rows] == ["row 1", "row 3"]
    assert [len(ids) for ids in kept.token_ids] == [3, 3]
    assert "1 prompt over 3 tokens" in kept.notes[0] and "row 2 has 10" in kept.notes[0]
    with pytest.raises(InputError, match="every prompt is longer"):
        tokenize(load_dataset(settings), tiny(tmp_path), DataSettings(max_prompt_tokens=1))


def test_rows_may_bring_their_own_template_arguments(tmp_path):
    tokenizer = tiny(tmp_path, "{{ mode }}{{ tools | tojson }}{{ raise_exception('no') if mode == 'bad' }}")
    rows = [{"prompt": "x"}, {"prompt": "x", "tools": '["<t>"]', "chat_template_kwargs": {"mode": "own"}}]
    settings = DataSettings(rows, template_args={"mode": "run"})
    token_ids = tokenize(load_dataset(settings), tokenizer, settings).token_ids
    assert list(map(tokenizer.decode, token_ids)) == ["runnull", 'own["<t>"]']
    rows.append({"prompt": "x", "chat_template_kwargs": {"mode": "bad"}})
    with pytest.raises(InputError, match=r"^row 3: the chat template"):
        tokenize(load_dataset(settings), tokenizer, settings)


def test_only_token_ids_need_no_tokenizer():
    settings = DataSettings([{"prompt": [3, 1], "label": "4"}])
    assert list(tokenize(load_dataset(settings), None, settings).token_ids) == [[3, 1]]
    with pytest.raises(InputError, match=r"row 2: .* no tokenizer"):
        tokenize(load_dataset(DataSettings([[3], "text"])), None, settings)


@pytest.fixture(scope="module")
def smollm():
    try:
        return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    except InputError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture(scope="module")
def oracle(smollm):
    # AutoTokenizer would rebuild this model's tokenizer as GPT-2's, and lose its splitting of digits.
    return pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(smollm)


def test_real_prompts_get_the_ids_of_transformers(smollm, oracle, shared):
    rows = load_dataset(DataSettings(shared("data/dapo-math-17k.parquet"))).rows[::40]
    chats = [row.prompt for row in rows]
    expected = oracle.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert Tokenizer.load(smollm).encode_prompts(chats) == expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3_1", "llama3_2"])
def test_published_templates_get_the_ids_of_transformers(tmp_path, smollm, oracle, name, caplog):
    trl = importlib.util.find_spec("trl") or pytest.skip("trl, which ships the templates, is not installed")
    template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    for file in smollm.glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer.load(tmp_path)

    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = {"role": "tool", "content": "23"}
    for chat, arguments in [([USER], {"enable_thinking": False}), ([USER, call, result], {"tools": [TOOL]})]:
        expected = oracle.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, **arguments
        )["input_ids"]
        assert tokenizer.encode_prompt(chat, template_args=arguments) == expected

    turn = tokenizer.encode_turn([result], last_token=tokenizer.eos_token_ids[0], template_args=arguments)
    assert "23" in tokenizer.decode(turn)
    assert tokenizer.decode(expected).endswith(tokenizer.decode(turn))
    assert not caplog.messages
