"""Translating the Python parameter names in a library error to a command's options."""

import re
from collections.abc import Iterable

import click

# A quoted value, which is kept as it is, or an identifier that is not part of a path, a file name or an option.
_TOKEN = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w/\\.:-])(?P<tick>`?)(?P<name>[a-z_]+)"""
    r"""(?P<assignment>=(?P<flag>(?:True|False)\b)?)?(?P=tick)(?(assignment)|(?![\w/\\-]|\.\w))"""
)


def translate_parameter_names(
    message: str, parameters: Iterable[click.Parameter], values: Iterable[object] = ()
) -> str:
    """Return `message` with each reference to one of `parameters` replaced by its option.

    A reference is `name` in backticks, name=value, a name with an underscore, or a name that starts the message as
    in "threads is 0". Any other word is prose. name=True and name=False become the corresponding flag.

    Args:
        message: The text of a library error.
        parameters: The command's parameters, whose names are those of the API.
        values: The command's arguments. A name that occurs in one of them may be the user's text, and is kept.
    """
    options = {option.name: option for option in parameters if isinstance(option, click.Option)}
    user_words = set(re.findall(r"\w+", " ".join(map(str, values))))

    def replace_reference(match: re.Match[str]) -> str:
        name, option = match["name"], options.get(match["name"])
        if option is None:
            return match[0]
        is_subject = match.start() == 0 and message.startswith((" is ", " must "), match.end())
        is_unmarked_reference = match["assignment"] or "_" in name or is_subject
        if not (match["tick"] or (is_unmarked_reference and name not in user_words)):
            return match[0]
        long_name = max(option.opts, key=len)
        if match["flag"] == "False" and option.is_flag:
            return option.secondary_opts[0] if option.secondary_opts else f"no {long_name}"
        return long_name if match["flag"] and option.is_flag else long_name + (match["assignment"] or "")

    return _TOKEN.sub(replace_reference, message)
