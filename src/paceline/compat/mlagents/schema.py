"""The blocks of a trainer file, with ML-Agents' own defaults. A nested block is read separately."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from paceline.settings.base import Settings
from paceline.settings.values import Count, NonNegative, Positive, Real, Seconds, Share, Whole


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


_AnyCase = BeforeValidator(_lower)
Text = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, int | float) else x)]
Decay = Annotated[Literal["linear", "constant"], _AnyCase]
SamplerType = Literal["constant", "uniform", "gaussian", "multirangeuniform"]
Encoder = Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"]


class File(Settings):
    default_settings: Any = None
    behaviors: Any = None
    environment_parameters: Any = None
    parameter_randomization: Any = None
    env_settings: Any = None
    engine_settings: Any = None
    checkpoint_settings: Any = None
    torch_settings: Any = None
    debug: bool = False


class Behavior(Settings):
    trainer_type: Annotated[Literal["ppo", "sac", "poca"], _AnyCase] = "ppo"
    max_steps: Count = 500_000
    time_horizon: Count = 64
    summary_freq: Count = 50_000
    checkpoint_interval: Count = 500_000
    keep_checkpoints: Count = 5
    even_checkpoints: bool = False
    init_path: Text | None = None
    threaded: bool = False
    framework: Any = None
    output_path: Any = None
    hyperparameters: Any = None
    network_settings: Any = None
    reward_signals: Any = None
    self_play: Any = None
    behavioral_cloning: Any = None


class OnPolicy(Settings):
    batch_size: Count = 1024
    buffer_size: Count = 10_240
    learning_rate: NonNegative = 3e-4
    beta: NonNegative = 5e-3
    epsilon: NonNegative = 0.2
    lambd: Share = 0.95
    num_epoch: Count = 3
    learning_rate_schedule: Decay = "linear"
    beta_schedule: Decay | None = None
    epsilon_schedule: Decay | None = None
    shared_critic: bool = False


class OffPolicy(Settings):
    batch_size: Count = 128
    buffer_size: Count = 50_000
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Decay = "constant"
    buffer_init_steps: Whole = 0
    tau: Share = 5e-3
    steps_per_update: Positive = 1.0
    reward_signal_steps_per_update: Positive | None = None
    init_entcoef: Positive = 1.0
    save_replay_buffer: bool = False


class Network(Settings):
    normalize: bool = False
    hidden_units: Count = 128
    num_layers: Whole = 2
    vis_encode_type: Annotated[Encoder, _AnyCase] = "simple"
    goal_conditioning_type: Annotated[Literal["hyper", "none"], _AnyCase] = "hyper"
    deterministic: bool = False
    memory: Any = None


class Memory(Settings):
    sequence_length: Count = 64
    memory_size: Count = 128


class Signals(Settings):
    extrinsic: Any = None
    gail: Any = None
    curiosity: Any = None
    rnd: Any = None


class Signal(Settings):
    gamma: Share = 0.99
    strength: NonNegative = 1.0
    network_settings: Any = None


class LearnedSignal(Signal):
    learning_rate: NonNegative = 3e-4
    encoding_size: Count | None = None


class Rnd(LearnedSignal):
    learning_rate: NonNegative = 1e-4


class Gail(LearnedSignal):
    demo_path: Text
    use_actions: bool = False
    use_vail: bool = False


class Cloning(Settings):
    demo_path: Text
    steps: Whole = 0
    strength: NonNegative = 1.0
    samples_per_update: Whole = 0
    num_epoch: Count | None = None
    batch_size: Count | None = None


class SelfPlayBlock(Settings):
    save_steps: Count = 20_000
    team_change: Count | None = None
    swap_steps: Count = 2000
    window: Count = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: Real = 1200.0


class SamplerBlock(Settings):
    sampler_type: Annotated[SamplerType, _AnyCase]
    sampler_parameters: Any


class SamplerParameters(Settings):
    seed: int = -1


class Constant(SamplerParameters):
    value: Real = 0.0


class Uniform(SamplerParameters):
    min_value: Real = 0.0
    max_value: Real = 1.0


class Gaussian(SamplerParameters):
    mean: Real = 1.0
    st_dev: NonNegative = 1.0


class Ranges(SamplerParameters):
    intervals: list[tuple[Real, Real]] = [(0.0, 1.0)]  # noqa: RUF012


class LessonBlock(Settings):
    name: Text | None = None
    value: Any
    completion_criteria: Any = None


class Criteria(Settings):
    behavior: Text
    measure: Annotated[Literal["reward", "progress"], _AnyCase] = "reward"
    threshold: Real = 0.0
    min_lesson_length: Whole = 0
    signal_smoothing: bool = True
    require_reset: bool = False


class EnvBlock(Settings):
    env_path: Text | None = None
    env_args: list[Text] | None = None
    base_port: Count = 5005
    num_envs: Count = 1
    num_areas: Count = 1
    timeout_wait: Seconds = 60.0
    seed: int = -1
    max_lifetime_restarts: int = 10
    restarts_rate_limit_n: int = 1
    restarts_rate_limit_period_s: Real = 60.0


class Engine(Settings):
    width: Count = 84
    height: Count = 84
    quality_level: Whole = 5
    time_scale: Positive = 20.0
    target_frame_rate: int = -1
    capture_frame_rate: int = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


class CheckpointBlock(Settings):
    run_id: Text = "ppo"
    results_dir: Text = "results"
    initialize_from: Text | None = None
    resume: bool = False
    force: bool = False
    inference: bool = False
    load_model: bool = False
    train_model: bool = False


class Torch(Settings):
    device: Text | None = None
