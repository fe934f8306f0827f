"""The columns of the two tables that hold each row's state between launches."""

PROMPT_SLOT, PROMPT_LENGTH, SLOT, FIRST, LAST = range(5)  # of `rows`: see attention
TOKEN, LIVE, STREAM, LIMIT = range(4)  # of `lanes`: see sampling
