"""What the fuzzers of parsers share."""

import os
import re

ROUNDS = int(os.environ.get("MMSPARSE_FUZZ_ROUNDS", 80))
WORDS = [b"", b"-1", b"0", b"1e999", b"nan", b"49999999", b"9" * 30, b'"', b"\n", b"[]", b"\xff"]


def attempt(function, path, *arguments):
    try:
        return function(path, *arguments)
    except ValueError as error:
        assert path.name in str(error) and not isinstance(error.__cause__, MemoryError), error
        return error


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at = generator.randrange(min(len(data), generator.choice([400, 10**6])) or 1)
        match generator.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + generator.randrange(1, 30)]
            case 2:
                data[at : at + 4] = generator.choice([b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4)])
            case 3 if word := re.search(rb"[\w.-]+", bytes(data[at:])):
                data[at + word.start() : at + word.end()] = generator.choice(WORDS)
            case _:
                data[at : at + 1] = generator.randbytes(1)
    return bytes(data)
