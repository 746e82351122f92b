"""Text: decoding files, tokenizers, chat templates and final answers."""

from halfbyte._text.files import open_text, optional_json_object, read_json_object, read_text, text_config
from halfbyte._text.prompts import Message, Prompt, PromptTooLong
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.tokenizer_files import TOKENIZER_FILES

__all__ = [
    "TOKENIZER_FILES",
    "Message",
    "Prompt",
    "PromptTooLong",
    "Tokenizer",
    "open_text",
    "optional_json_object",
    "read_json_object",
    "read_text",
    "text_config",
]
