"""A token file."""

from carpool_protos.credentials import MIN_TOKEN_CHARACTERS, checked_token, parse_tokens

SEEDS = [
    b"0123456789abcdef",
    b"\xef\xbb\xbfTokens\r\n# For the shop\r\n\r\n Zm9vYmFyYmF6cXV4MDE= \r\n",
]


def check(data):
    found, skipped = parse_tokens(data)
    for token in found:
        assert len(checked_token(token, "the file")) >= MIN_TOKEN_CHARACTERS
        assert token.encode() in data
    assert skipped.isprintable()
    return bool(found)
