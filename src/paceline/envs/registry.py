"""The kinds of env that are named by a prefix, and what the rest of Paceline may ask of a kind.

To add one, subclass `source.EnvSource` and list it in `SOURCES`. An ENV with no such prefix is a
Gymnasium id or a callable, which `EnvSource` itself handles.
"""

import pkgutil
from typing import Any, NamedTuple

SOURCES = {
    "vector:": "paceline.envs.vector.source:VectorSource",
    "envpool:": "paceline.envs.vector.envpool:EnvPoolSource",
    "gymnax:": "paceline.jax_envs.gymnax:GymnaxSource",
    "jax:": "paceline.jax_envs.source:JaxSource",
    "unity:": "paceline.envs.unity.source:UnitySource",
    "godot:": "paceline.envs.godot.source:GodotSource",
}
"""By name, so that a source and its dependencies are imported only when it is used."""


class Capabilities(NamedTuple):
    """Known before any env is opened. What is known only afterwards is stated by `Simulator`."""

    is_external: bool = False
    """Each env is another program. The defaults are then one env, and a worker for each env."""
    has_own_teams: bool = False
    """The `teams` setting is refused."""
    allows_unused_policies: bool = False
    """A policy that plays no agent gets a warning, not an error."""
    can_change_on_resume: bool = False
    """A resume may change its path and arguments, `envs`, `env_params`, `pace` and `policy_lag`."""
    is_batched: bool = False
    """One instance steps many envs, and resets each by itself, so `env_params` cannot reach it."""
    is_compiled: bool = False
    """It is a `jax_envs.source.JaxSource`, whose steps can be compiled with the policy."""
    takes_wrappers: bool = True
    """The env is a Python object that the `wrappers` setting can wrap."""
    video_refusal: str = ""
    """The message for `--video`, if it cannot render one."""


def find(env: Any) -> Any:
    """The `EnvSource` subclass for an ENV string, or for an object with an `env_prefix`."""
    name = env if isinstance(env, str) else getattr(env, "env_prefix", None)
    for prefix, source in SOURCES.items():
        if isinstance(name, str) and name.startswith(prefix):
            return pkgutil.resolve_name(source)
    return None
