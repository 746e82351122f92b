"""Reads tokenizer.json and the files beside it, which add tokens and templates by transformers' rules."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte._errors import InputError
from halfbyte._text.files import optional_json_object, read_text

if TYPE_CHECKING:
    import tokenizers

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    # Only other programs read these.
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "*.model",
    "*.tiktoken",
)
"""As glob patterns."""

_STANDARD_TOKENS = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        own = optional_json_object(folder / "tokenizer_config.json")
        legacy = optional_json_object(folder / "special_tokens_map.json")
        # A config that lists the added tokens makes the two older files obsolete.
        self._is_legacy = "added_tokens_decoder" not in own
        self._config = own | legacy if self._is_legacy else own
        extra = own.get("extra_special_tokens") or own.get("additional_special_tokens")
        if self._is_legacy and not extra:
            extra = legacy.get("additional_special_tokens")
        groups = [extra, legacy.get("extra_special_tokens") if self._is_legacy else None]
        self._unnamed = [token for group in groups if isinstance(group, list) for token in group]

        named = dict.fromkeys(_STANDARD_TOKENS) | {
            k: v for k, v in self._config.items() if k.endswith("_token")
        }
        for group in groups:
            named |= group if isinstance(group, dict) else {}
        self._named = {name: token for name, token in named.items() if _content(token)}

        self.special_tokens = {name: _content(token) for name, token in self._named.items()}
        """By names such as "bos_token", which a template can use."""

        self.eos_tokens = [_content(config.get("eos_token")) for config in (legacy | own, self._config)]
        """The files may disagree, and then either one ends a turn."""

    def backend(self) -> tokenizers.Tokenizer:
        import tokenizers

        path = self._folder / "tokenizer.json"
        text = read_text(path)
        try:
            backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path} is not a tokenizer ({error}); download it again") from None
        # Whoever saved the tokenizer may have left these on.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(self._config.get("split_special_tokens"))
        try:
            backend.add_tokens(self._further_tokens(backend.get_added_tokens_decoder()))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f'{self._folder}: "added_tokens_decoder" in tokenizer_config.json must map ids to tokens, '
                "and added_tokens.json tokens to ids"
            ) from None
        return backend

    def templates(self) -> dict[str, str]:
        """The source of each chat template, by name."""
        folder = self._folder
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        if (folder / "chat_template.jinja").is_file():
            files["default"], listed = folder / "chat_template.jinja", None
        else:
            listed = self._config.get("chat_template")
            listed = listed or optional_json_object(folder / "chat_template.json").get("chat_template")
        try:
            if isinstance(listed, list):
                listed = {entry["name"]: entry["template"] for entry in listed}
            sources = {"default": listed} if isinstance(listed, str) else dict(listed or {})
        except (KeyError, TypeError):
            raise InputError(f'{folder}: "chat_template" must be text or a list of named templates') from None
        return {name: str(text) for name, text in sources.items()} | {
            name: read_text(path) for name, path in files.items()
        }

    def _further_tokens(self, known: Mapping[int, tokenizers.AddedToken]) -> list[tokenizers.AddedToken]:
        """The tokens that the other files add to tokenizer.json's, or change, in the order of their ids."""
        named = set(self.special_tokens.values())
        if self._is_legacy:
            special = named | set(map(_content, self._unnamed))
            listed = {
                int(index): {"content": text, "special": text in special}
                for text, index in optional_json_object(self._folder / "added_tokens.json").items()
                if index not in known
            }
        else:
            listed = {int(index): token for index, token in self._config["added_tokens_decoder"].items()}
        unchanged = set(map(repr, known.values()))
        tokens = [
            token for _, entry in sorted(listed.items()) if repr(token := _token(entry)) not in unchanged
        ]
        for token in tokens:
            token.special = token.special or token.content in named
        seen = {"", *(token.content for token in (*known.values(), *tokens))}
        for entry in (*self._named.values(), *self._unnamed):
            if _content(entry) not in seen:
                seen.add(_content(entry))
                flags = entry if isinstance(entry, dict) else {"content": entry}
                tokens.append(_token({**flags, "special": True}))
        return tokens


def _content(token: Any) -> str:
    """A token is written as its text, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    import tokenizers

    return tokenizers.AddedToken(
        entry["content"], **{key: entry[key] for key in _TOKEN_FLAGS if key in entry}
    )
