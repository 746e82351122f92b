"""From a request's prompts or messages to token ids."""

from typing import Any

from halfbyte._data import DataSettings
from halfbyte._model import ModelFiles, token_ids
from halfbyte._serve.bodies import ChatBody
from halfbyte._serve.errors import ApiError
from halfbyte._text.prompts import checked_prompt, is_token_ids


def listed_prompts(prompt: Any) -> list[Any]:
    """OpenAI takes a text, token ids, or a list of either."""
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_list else [prompt]


def encode_prompt(prompt: Any, files: ModelFiles) -> list[int]:
    """A text is continued as it stands, without the chat template."""
    checked = checked_prompt(prompt)
    if isinstance(checked, str):
        return files.need_tokenizer().without_chat_template().encode_prompt(checked)
    if not is_token_ids(checked):
        raise ApiError(400, "prompt must be text or token ids; send a chat as messages", param="prompt")
    return token_ids(checked, "prompt")


def encode_chat(body: ChatBody, files: ModelFiles, settings: DataSettings) -> list[int]:
    tokenizer = files.need_tokenizer()
    if not settings.use_chat_template:
        tokenizer = tokenizer.without_chat_template()
    arguments = {**settings.template_args, **body.chat_template_kwargs}
    if body.tools:
        arguments["tools"] = body.tools
    return tokenizer.encode_prompt(body.messages, system=settings.system_prompt, template_args=arguments)
