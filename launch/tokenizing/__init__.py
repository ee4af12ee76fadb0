"""What launch/tokenize runs."""


class BadInputError(Exception):
    """Something that the user can fix. The message says where and what."""
