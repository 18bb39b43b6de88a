"""The game's side of the ML-Agents protocol. Each agent is paid for matching the sign that it sees.

It writes what it was told to `--log`, one JSON line at a time.
"""

import argparse
import io
import json
import os
import struct
import sys
import time

import grpc
import numpy as np
from PIL import Image

from paceline.envs.unity import messages, side_channels

parser = argparse.ArgumentParser()
parser.add_argument("--mlagents-port", type=int)
parser.add_argument("--brains", nargs="+", default=["My Agent?team=0"], help="NAME or NAME@FRAME")
parser.add_argument("--rich", action="store_true", help="a camera and a buffer sensor as well")
parser.add_argument("--old", action="store_true", help="as Unity's package 2 sends things")
parser.add_argument("--goal", action="store_true", help="the sign is marked as a goal signal")
parser.add_argument("--grid", action="store_true", help="an uncompressed image as well")
parser.add_argument("--fault", nargs=2, default=[None, -1], metavar=("HOW", "FRAME"))
parser.add_argument("--log", default=os.devnull)
AGENTS, LENGTH = 3, 4


def png(*planes):
    data = io.BytesIO()
    Image.fromarray(np.stack(planes, axis=-1).astype(np.uint8)).save(data, "PNG")
    return data.getvalue()


class Game:
    def __init__(self, options):
        self.options, self.frame, self.signs = options, 0, {}
        address, settings = f"127.0.0.1:{options.mlagents_port}", [("grpc.enable_http_proxy", 0)]
        self.call = grpc.insecure_channel(address, settings).unary_unary(
            f"/{messages.SERVICE}/{messages.METHOD}",
            messages.Message.SerializeToString,
            messages.Message.FromString,
        )

    def play(self):
        hello = messages.new_message()
        hello.output.about.version = "1.5.0"
        hello.output.about.package_version = "2.0.1" if self.options.old else "3.0.0"
        seed = self.call(hello, wait_for_ready=True, timeout=60).input.welcome.seed
        self.rng = np.random.default_rng(seed)
        self.log(seed=seed, arguments=sys.argv[1:], pid=os.getpid())
        reply = self.call(messages.new_message())
        while reply.header.status == messages.OK:
            how, at = self.options.fault
            if self.frame == int(at):
                if how == "leave":
                    return
                if how == "quit":
                    self.call(messages.new_message(messages.CLOSING))
                    return
                os._exit(3) if how == "crash" else time.sleep(float(how))
            reply = self.call(self.answer(reply.input.step))
        self.log(closed=True)

    def answer(self, order):
        for channel, payload in side_channels.frames(order.side_channel):
            self.log(channel=str(channel), payload=payload.hex())
        message, actions = messages.new_message(), {x.key: x.value.agents for x in order.actions}
        for key, _, first in (brain.partition("@") for brain in self.options.brains):
            if self.frame < int(first or 0):
                continue
            if self.frame == int(first or 0):
                self.broadcast(message.output.about.brains.add(name=key))
            infos = message.output.step.infos.add(key=key).value.agents
            for agent in range(AGENTS):
                reward = self.score(key, agent, actions[key][agent]) if key in actions else 0
                is_over = key in actions and (self.frame + agent) % LENGTH == 0
                self.describe(infos, key, agent, reward=0 if is_over else reward)
                if is_over:  # After its new beginning, as a trainer must allow for.
                    self.describe(infos, key, agent, reward=reward, done=True, group_reward=1)
        statistic = struct.pack("<i", 5) + b"Ticks" + struct.pack("<fi", 1, 2)
        header = side_channels.STATISTICS.bytes_le + struct.pack("<i", len(statistic))
        message.output.step.side_channel = header + statistic
        self.frame += 1
        return message

    def broadcast(self, brain):
        if self.options.old:
            brain.old_sizes.append(3)
        else:
            brain.actions.continuous, brain.actions.discrete = 1, 1
            brain.actions.branches.append(3)

    def score(self, key, agent, action):
        choice = action.old_vector[0] if self.options.old else action.discrete[0]
        if choice == 2:
            os._exit(99)
        return float(choice == (self.signs[key, agent] > 0))

    def describe(self, infos, key, agent, **fields):
        info = infos.add(id=agent, group_id=1, **fields)
        info.forbidden.extend([False, False, True])
        sign = self.rng.choice([-1, 1])
        if not info.done:
            self.signs[key, agent] = sign
        vector = info.observations.add(
            shape=[2], dimension_properties=[1], is_goal=self.options.goal
        )
        vector.floats.data.extend([sign, 0])
        if self.options.grid:
            grid = info.observations.add(shape=[2, 5, 5], dimension_properties=[1, 2, 2])
            grid.floats.data.extend(range(50))
        if self.options.rich:
            shape, kinds = ([6, 8, 2], [2, 2, 1]) if self.options.old else ([2, 6, 8], [1, 2, 2])
            plane = np.arange(48).reshape(6, 8)
            camera = info.observations.add(shape=shape, dimension_properties=kinds, compression=1)
            camera.png = png(plane, plane + 2, plane + 4) + png(plane + 100, plane, plane)
            camera.channel_mapping.extend([0, 0, 0, 1, -1, -1])
            buffer = info.observations.add(shape=[3, 2], dimension_properties=[4, 1])
            buffer.floats.data.extend([0.05, 0, 1, 2, 0, 0])

    def log(self, **facts):
        with open(self.options.log, "a") as file:  # noqa: PTH123
            file.write(json.dumps(facts) + "\n")


if __name__ == "__main__":
    try:
        Game(parser.parse_known_args()[0]).play()
    except grpc.RpcError:
        sys.exit(1)
