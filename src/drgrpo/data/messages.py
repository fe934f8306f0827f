"""Checks a chat prompt: a list of messages, each with a role and its content."""

from collections.abc import Mapping
from typing import Any

from drgrpo.data.limits import check_text
from drgrpo.errors import UserError

Messages = list[dict[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool")  # templates skip others in silence


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def question_and_chat(prompt: Any, where: str) -> tuple[Any, Messages | None]:
    """A chat's question is its last user turn. Any other prompt is its own question."""
    if not is_chat(prompt):
        return prompt, None
    messages = checked_chat(prompt, where)
    return messages[last_user_turn(messages)]["content"], messages


def checked_chat(chat: Any, where: str) -> Messages:
    messages = [_checked(item, f"{where}: message {n}") for n, item in enumerate(chat, 1)]
    roles = [message["role"] for message in messages]
    asked = roles[:-1] if ends_in_prefill(messages) else roles
    if "user" not in asked or asked[-1] not in ("user", "tool"):
        raise UserError(
            f"{where}: the chat's turns are {roles!s:.200}; end it with the user's turn, or with "
            "the first words of the assistant's reply to that"
        )
    # One with nothing at all may be for an environment to fill.
    if messages[last_user_turn(messages)]["content"].isspace():
        raise UserError(f"{where}: the user's last message is empty; fill it in or remove the row")
    return messages


def ends_in_prefill(messages: Messages | None) -> bool:
    """Whether the last turn is the assistant's, which the model then carries on."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and not last.get("tool_calls")


def last_user_turn(messages: Messages) -> int:
    return max(turn for turn, message in enumerate(messages) if message["role"] == "user")


def _checked(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, Mapping) or item.get("role") not in ROLES:
        raise UserError(f"{where} is {item!r:.80}; give it a `role` of {', '.join(ROLES)}")
    # Arrow gives every message the keys of all the others, and templates ask which keys there are.
    message = {key: value for key, value in item.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{where} has the content {content!r:.80}; give it text as `content`")
    check_text(content, where)
    return message | {"content": content}


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
