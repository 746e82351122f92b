"""A model's tokenizer and chat template, as version 0.1 read them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte._text import optional_json_object, read_text
from halfbyte._text.prompts import Prompt, is_token_ids
from halfbyte._text.template import ChatTemplate
from halfbyte._text.tokenizer import listed_ids


class _Template(ChatTemplate):
    def _as_expected(self, message: Mapping[str, Any], source: str) -> Mapping[str, Any]:
        return message


class FormerTokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        config = optional_json_object(folder / "tokenizer_config.json")
        entries = optional_json_object(folder / "special_tokens_map.json") | config
        texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in entries.items()}
        special = {
            key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)
        }

        self._backend = backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        known = backend.get_added_tokens_decoder()
        listed = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
        backend.add_tokens([tokenizers.AddedToken(**listed[i]) for i in sorted(listed) if i not in known])
        self.added_tokens: Mapping[int, Any] = backend.get_added_tokens_decoder()

        self._bos = backend.token_to_id(special.get("bos_token", ""))
        ends = optional_json_object(folder / "generation_config.json").get("eos_token_id")
        self.eos_token_ids = listed_ids(backend.token_to_id(special.get("eos_token", "")), ends)

        named = config.get("chat_template")
        named = named or optional_json_object(folder / "chat_template.json").get("chat_template") or []
        sources = {"default": named} if isinstance(named, str) else {e["name"]: e["template"] for e in named}
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        sources |= {name: read_text(folder / f) for name, f in files.items() if (folder / f).is_file()}
        self._template = _Template(sources, special, str(folder)) if sources else None

    def encode(self, prompt: Prompt, system: str, arguments: Mapping[str, Any], templated: bool) -> list[int]:
        chat: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if is_token_ids(prompt):
            return chat
        if system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        template = self._template if templated else None
        text = template.prompt(chat, arguments) if template else "\n\n".join(m["content"] for m in chat)
        ids: list[int] = self._backend.encode(text, add_special_tokens=not template).ids
        return ids[1:] if ids[:2] == [self._bos, self._bos] else ids

    def text_of(self, token: int) -> str:
        return str(self._backend.decode([token], skip_special_tokens=False))
