"""Feeds a reader damaged input under a memory cap: python fuzz_readers.py bundle|snapshot [ROUNDS [SEED]]

It prints how often each outcome came. Any exception but a refusal, and any warning, ends it with a traceback.
"""

import copy
import hashlib
import json
import random
import re
import resource
import struct
import sys
import warnings
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import msgpack
import numpy as np

from qlstm import model as m
from qlstm.errors import QlstmError
from qlstm.sessions.durability.snapshot import FORMAT, MAGIC, Snapshot
from random_models import (
    random_float_lstm,
    random_integer_dense,
    random_integer_lstm,
    random_matrix,
    random_signal,
    random_vector,
)

HEADROOM_BYTES = 1 << 30
NUMBERS = [0, 1, -1, 2, 3, 255, 2**16, 2**20, 2**20 + 1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, 2**64 - 1, -(2**63)]
NUMBERS += [0.5, 1e-45, 1e-30, 1e30, 3e38, 1e308, float("inf"), float("nan")]
OTHERS = [
    None,
    True,
    "",
    "x" * 300,
    "int8",
    "uint8",
    "int32",
    "int64",
    "float32",
    "F16",
    "I8",
    "BF16",
    "lstm",
    "context",
]
OTHERS += [[], {}, [0], [2**31, 2**31], [0, 2**62], [1] * 70, [[[[[1]]]]], {"size": 1}, ["a"]]


def cap_memory(pid=0):
    """Lets a process grow by HEADROOM_BYTES at most."""
    pages = int(Path(f"/proc/{pid or 'self'}/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + HEADROOM_BYTES
    resource.prlimit(pid, resource.RLIMIT_AS, (limit, limit))


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        huge = rng.choice([b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\xc9", b""]) + b"\x7f\xff\xff\xff"  # msgpack lengths
        choices = [
            (1, rng.randbytes(1)),
            (4, rng.randbytes(4)),
            (len(data), b""),
            (5, huge),
            (0, b"\x91" * 2000),
            (1, b""),
        ]
        length, new = rng.choice(choices)
        data[at : at + length] = new
    return bytes(data)


def damage_tree(rng, tree):
    """A copy of nested maps and lists with some values replaced, dropped or added."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (places := list(_places(tree))):
            break
        parent, key = rng.choice(places)
        old, new = parent[key], copy.deepcopy(rng.choice(rng.choice([NUMBERS, NUMBERS, OTHERS])))
        match rng.randrange(8):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, dict):
                parent[rng.choice(["extra", "kind", "input", "size", "step"])] = new
            case 2 | 3:  # Everywhere, so that sizes still agree and the checks behind theirs are reached
                for other, name in places:
                    if type(old) in (int, float) and type(other[name]) is type(old) and other[name] == old:
                        other[name] = copy.deepcopy(new)
            case _:
                parent[key] = new
    return tree


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(tree[key])


def models():
    rng = np.random.default_rng(0)
    real, codes = m.Signal(6), random_signal(rng, 6)
    lstm = random_integer_lstm(rng, 6, 5, 4, peephole=True, layer_norm=True)
    dense = {"weights": random_matrix(rng, (6, 6), "int8-weights"), "bias": random_vector(rng, 6)}
    return [
        m.Model([lstm, random_integer_dense(rng, lstm.output, 3)]),
        m.Model([random_integer_lstm(rng, 6, 5, cifg=True)]),
        m.Model([random_float_lstm(rng, 6, 5, 4, peephole=True, layer_norm=True, precision="fp16")]),
        m.Model([m.Context(input=codes, output=replace(codes, size=9))], sample_rate=8000),
        m.Model([m.Pad(input=real, output=m.Signal(8), before=1, after=1)]),
        m.Model([m.Transpose(input=real, output=real, rows=2), m.FloatDense(input=real, output=real, tensors=dense)]),
        m.Model([m.Quantize(input=real, output=codes), m.Dequantize(input=codes, output=real)]),
        m.Model([m.Conv1d(input=real, output=m.Signal(4), tensors={"weights": random_matrix(rng, (2, 2, 2))})]),
        m.Model(
            [m.Embedding(input=m.Signal(2, "int32"), output=real, tensors={"weights": random_matrix(rng, (5, 3))})]
        ),
        m.Model([m.FloatSoftmax(input=real, output=real), m.Magnitude(input=real, output=m.Signal(3), channels=3)]),
        m.Model([m.LayerNorm(input=real, output=real, tensors=dict.fromkeys(dense, dense["bias"]))]),
        m.Model([m.IntegerActivation(input=codes, output=codes, function="tanh")]),
        m.Model([m.IntegerSoftmax(input=codes, output=m.Signal(6, "int8", 1 / 256, -128))]),
    ]


def damaged_bundle(rng, data):
    size = int.from_bytes(data[:8], "little")
    header, tensors = json.loads(data[8 : 8 + size]), data[8 + size :]
    match rng.randrange(8):
        case 0:
            return damage_bytes(rng, data)
        case 1:
            header = damage_tree(rng, header)
        case 2:
            tensors = bytes(rng.choice([0, 0x7F, 0x80, 0xFF]) if rng.random() < 0.02 else each for each in tensors)
        case _:
            manifest = json.loads(header["__metadata__"]["qlstm"])
            header["__metadata__"]["qlstm"] = json.dumps(damage_tree(rng, manifest))
    text = json.dumps(header).encode()
    # With a right checksum, so that the reader looks further.
    blank = struct.pack("<Q", len(text)) + re.sub(rb"[0-9a-f]{64}", b"0" * 64, text, count=1) + tensors
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1)


def damaged_snapshot(rng, data):
    """Most get a right checksum, so that the reader looks further."""
    if rng.random() < 0.2:
        return damage_bytes(rng, data)
    fields = asdict(Snapshot.parse(data))
    match rng.randrange(3):
        case 0:
            body = damage_bytes(rng, msgpack.packb(fields))
        case 1:
            body = msgpack.packb(damage_tree(rng, fields))
        case _:
            part = rng.choice(["state", "buffered"])
            body = msgpack.packb(fields | {part: damage_bytes(rng, fields[part])})
    content = MAGIC + struct.pack("<H", FORMAT) + body
    return content + hashlib.sha256(content).digest()


def _read_bundle(data):
    json.dumps(m.parse_bundle("damaged", data).model.describe(), allow_nan=False)


def main(reader, rounds=3000, seed=0):
    if reader == "bundle":
        samples, damage, read = [m.bundle_bytes(model) for model in models()], damaged_bundle, _read_bundle
    else:
        samples, damage, read = [Snapshot("m", "v", bytes(40), b"12").to_bytes()], damaged_snapshot, Snapshot.parse
    warnings.simplefilter("error")
    cap_memory()
    rng, outcomes = random.Random(int(seed)), Counter()
    for _ in range(int(rounds)):
        try:
            read(damage(rng, rng.choice(samples)))
            outcomes["read"] += 1
        except QlstmError as error:
            outcomes[error.code] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
