"""The game's side of the Godot plugin's protocol. An agent is paid for matching the sign it sees.

Agent i's first episode lasts i + 1 steps, and its later ones four.
"""

import argparse
import json
import os
import random
import socket
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--env_seed", type=int, default=1)
parser.add_argument("--policies", nargs="+", default=["shared_policy"] * 3, help="of each agent")
parser.add_argument("--camera", action="store_true")
parser.add_argument("--old", action="store_true", help="one space for all, no names and no info")
parser.add_argument("--fault", nargs=2, default=[None, -1], metavar=("HOW", "STEP"))
parser.add_argument("--log", default=os.devnull)
LENGTH, HEIGHT, WIDTH = 4, 6, 8

SCRIPT_ERROR = "SCRIPT ERROR: No such key.\n          at: set_action (res://a.gd:7)\n"
REPLACEMENTS = {  # In the text of a step message.
    "null": ('"sign": [', '"sign": [null], "unread": ['),
    "nan": ('"sign": [', '"sign": [-nan], "unread": ['),
    "vector": ('"sign": [', '"sign": ["(1, 2)"], "unread": ['),
    "size": ('"sign": [', '"sign": [0, '),
    "key": ('"sign"', '"other"'),
    "blank": ('"camera_2d": "', '"camera_2d": null, "unread": "'),
    "agents": ('"done": [', '"done": [false, '),
    "reward": ('"reward": [', '"reward": ["a", 0, 0], "unread": ['),
    "type": ('"step"', '"hello"'),
    "garbage": ("{", "<"),
}


class Game:
    def __init__(self, options):
        self.options, self.steps, self.count = options, 0, len(options.policies)
        if options.fault[0] == "parse":
            print(SCRIPT_ERROR, end="", file=sys.stderr, flush=True)
            time.sleep(1000)
        self.stream = socket.create_connection(("127.0.0.1", options.port), 60).makefile("rwb")
        random.seed(options.env_seed)
        self.log(arguments=sys.argv[1:], pid=os.getpid())

    def play(self):
        while header := self.stream.read(4):
            order = json.loads(self.stream.read(int.from_bytes(header, "little")))
            if order["type"] == "close":
                self.log(closed=True)
                return
            if order["type"] != "handshake":
                self.send(json.dumps({"type": order["type"]} | getattr(self, order["type"])(order)))

    def env_info(self, order):
        observations = {"sign": {"space": "box", "size": [1]}}
        if self.options.camera:
            observations["camera_2d"] = {"space": "box", "size": [3, HEIGHT, WIDTH]}
            observations["lane"] = {"space": "discrete", "size": 3}
        actions = {"turn": {"action_type": "discrete", "size": 3}}  # Not in alphabetical order.
        actions["push"] = {"action_type": "continuous", "size": 2}
        spaces = {"observation_space": observations, "action_space": actions}
        if self.options.old:
            return {"n_agents": self.count, **spaces}
        each = {key: [space] * self.count for key, space in spaces.items()}
        return {"n_agents": self.count, "agent_policy_names": self.options.policies, **each}

    def reset(self, order):
        return {"obs": self.observe()}

    def action(self, order):
        self.steps += 1
        rewards = []
        for name, sign, action in zip(
            self.options.policies, self.signs, order["action"], strict=True
        ):
            if action["turn"] not in (0, 1, 2) or max(map(abs, action["push"])) > 1:
                os._exit(99)
            rewards.append(float(action["turn"] == 1 + (-sign if name == "contrary" else sign)))
        done = [(self.steps - agent) % LENGTH == 1 for agent in range(self.count)]
        info = {} if self.options.old else {"info": [{"steps": self.steps}] * self.count}
        return {"type": "step", "obs": self.observe(), "reward": rewards, "done": done, **info}

    def observe(self):
        self.signs = [random.choice([-1, 1]) for _ in range(self.count)]
        more = {"camera_2d": bytes(range(3 * HEIGHT * WIDTH)).hex(), "lane": 2.0}
        return [{"sign": [sign]} | (more if self.options.camera else {}) for sign in self.signs]

    def send(self, text):
        how, at = self.options.fault
        size = None
        if self.steps == int(at) and "reward" in text:
            if how in REPLACEMENTS:
                text = text.replace(*REPLACEMENTS[how], 1)
            elif how == "script":
                print(SCRIPT_ERROR * 50, end="", file=sys.stderr, flush=True)
            elif how == "huge":
                size = 2**31
            elif how in ("crash", "quit"):
                os._exit(3 if how == "crash" else 0)
            else:
                time.sleep(float(how))
        self.stream.write((size or len(text)).to_bytes(4, "little") + text.encode())
        self.stream.flush()

    def log(self, **facts):
        with open(self.options.log, "a") as file:  # noqa: PTH123
            file.write(json.dumps(facts) + "\n")


if __name__ == "__main__":
    Game(parser.parse_known_args()[0]).play()
