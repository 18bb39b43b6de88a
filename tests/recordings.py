"""Episode files of each kind, written as their makers write them."""

import base64
import json
import pickle
import struct

import lz4.frame
import numpy as np

import paceline as pl


def played(env, choose, steps):
    """(obs, action, reward, next_obs, terminated, truncated) for each step."""
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        next_obs, reward, terminated, truncated, _ = env.step(action := choose(env))
        yield obs, action, reward, next_obs, terminated, truncated
        obs = env.reset()[0] if terminated or truncated else next_obs


def write_own(path, env, choose, steps):
    with pl.EpisodeWriter(path, env.observation_space, env.action_space) as writer:
        for step in played(env, choose, steps):
            writer.add(*step)
    return path


def pack(value, protocol=5):
    data = value if isinstance(value, bytes) else pickle.dumps(value, protocol)
    return base64.b64encode(lz4.frame.compress(data)).decode()


def batch_of(steps, **replaced):
    names = "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"
    columns = {
        k: np.array(x).tolist() for k, x in zip(names, zip(*steps, strict=True), strict=True)
    }
    batch = {"type": "SampleBatch", **columns, **replaced}
    return {key: value for key, value in batch.items() if value is not None}


def step_lines(batch):
    """One step on each line, with no batch axis."""
    columns = {key: values for key, values in batch.items() if key != "type"}
    steps = zip(*columns.values(), strict=True)
    return json_lines(*(dict(zip(columns, step, strict=True)) for step in steps))


def json_lines(*batches):
    return "".join(json.dumps(batch) + "\n" for batch in batches)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _field(number, value):
    """Protocol buffers by hand, so that the reader's own table is not taken on trust."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(int(value) % 2**64)


def unity_demo(records, branches=(3,), png=None, ids=None, masks=None):
    """`records` are (obs, reward, done, timed_out, continuous, discrete), the last two or None."""

    def framed(message):
        return _varint(len(message)) + message

    meta = framed(_field(1, 1) + _field(2, b"Driver") + _field(3, len(records)))
    actions = _field(1, 1) + _field(3, b"".join(map(_varint, branches)))
    data = meta.ljust(33, b"\0") + framed(_field(7, b"Car?team=0") + _field(9, actions))
    for at, (obs, reward, done, timed_out, continuous, discrete) in enumerate(records):
        floats = _field(4, _field(1, np.float32(obs).tobytes()))
        info = _field(13, _field(1, _varint(len(obs))) + floats)
        info += (
            _field(13, _field(1, bytes([2, 2, 3])) + _field(2, 1) + _field(3, png)) if png else b""
        )
        info += _field(7, float(reward)) + _field(8, done) + _field(9, timed_out)
        info += _field(10, ids[at]) if ids else b""
        info += _field(11, bytes(not allowed for allowed in masks[at])) if masks else b""
        action = b""
        if continuous is not None:
            action = _field(6, struct.pack("<f", continuous)) + _field(7, _varint(discrete))
        data += framed(_field(1, info) + _field(2, action))
    return data + meta[1:]  # Some versions of Unity leave this behind.
