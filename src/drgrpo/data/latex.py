"""Finds LaTeX whose backslash was not doubled, which JSON reads as a control character."""

import re

# No text holds a backspace or a form feed before a word, but tabs and line ends do stand there.
_COMMANDS = (
    r"[bf][a-z]+|(?:times|theta|tfrac|tilde|triangle[a-z]*|therefore|text[a-z]*(?=\{)|right(?:arrow|(?=[)\]|\\]))"
    r"|rho|rangle|rceil|rfloor|rvert|rm|neq|nabla|notin|nmid|nleq|ngeq)(?![A-Za-z])"
)
# These also open ordinary lines, so they count only in a formula or right after a space.
_SHORT = r"(?:tanh?|tau|top|to|ne|neg|not|nu|ni)(?![\w).:'])"
_IN_FORMULA = r"""(?=[^$"]{0,60}(?:\$(?!\d)|\\\\[)\]]))"""
UNESCAPED = re.compile(
    rf"\\(?<!\\\\)(?:\\\\)*+({_COMMANDS}|{_SHORT}{_IN_FORMULA}|(?<=\w \\)(?=t){_SHORT})"
)
REMEDY = "write each backslash twice, as in \\\\frac"
