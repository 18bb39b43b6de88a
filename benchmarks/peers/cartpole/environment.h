// CartPole-v1 for RLtools, which has only continuous actions. The action's sign is the push.

#include <cmath>

#include <rl_tools/rl/environments/operations_generic.h>

template <typename T, typename TI>
struct CartPole : rl_tools::rl::environments::Environment<T, TI> {
    struct State { T x, speed, angle, spin; };
    struct Parameters {};
    struct Observation { static constexpr TI DIM = 4; };
    using ObservationPrivileged = Observation;
    static constexpr TI ACTION_DIM = 1, EPISODE_STEP_LIMIT = 500;
};

template <typename T, typename TI>
using ENVIRONMENT_FACTORY = CartPole<T, TI>;

#define FUNCTION template <typename D, typename T, typename TI, typename... Rest>
#define ENV D& device, const CartPole<T, TI>&
#define PARAMETERS const typename CartPole<T, TI>::Parameters&
#define STATE typename CartPole<T, TI>::State

namespace rl_tools {
FUNCTION void malloc(ENV) {}
FUNCTION void free(ENV) {}
FUNCTION void init(ENV) {}
FUNCTION void initial_parameters(ENV, PARAMETERS) {}
FUNCTION void sample_initial_parameters(ENV, PARAMETERS, Rest&...) {}
FUNCTION void initial_state(ENV, PARAMETERS, STATE& state) { state = {0, 0, 0, 0}; }

FUNCTION void sample_initial_state(ENV, PARAMETERS, STATE& state, Rest&... rng) {
    for (T* value : {&state.x, &state.speed, &state.angle, &state.spin}) {
        *value = random::uniform_real_distribution(device.random, T(-0.05), T(0.05), rng...);
    }
}

template <typename D, typename T, typename TI, typename Action, typename RNG>
T step(ENV, PARAMETERS, const STATE& now, const Matrix<Action>& action, STATE& next, RNG&) {
    const T dt = 0.02, gravity = 9.8, pole_mass = 0.1, mass = 1.1, half_length = 0.5;
    const T force = get(action, 0, 0) > 0 ? 10 : -10;
    const T sine = std::sin(now.angle), cosine = std::cos(now.angle);
    const T push = (force + pole_mass * half_length * now.spin * now.spin * sine) / mass;
    const T inertia = half_length * (T(4) / 3 - pole_mass * cosine * cosine / mass);
    const T turning = (gravity * sine - cosine * push) / inertia;
    const T acceleration = push - pole_mass * half_length * turning * cosine / mass;
    next = {now.x + dt * now.speed, now.speed + dt * acceleration,
            now.angle + dt * now.spin, now.spin + dt * turning};
    return dt;
}

FUNCTION T reward(ENV, PARAMETERS, const Rest&...) { return 1; }

template <typename D, typename T, typename TI, typename Spec, typename RNG>
void observe(ENV, PARAMETERS, const STATE& state, const typename CartPole<T, TI>::Observation&,
             Matrix<Spec>& observation, RNG&) {
    TI column = 0;
    for (T value : {state.x, state.speed, state.angle, state.spin}) {
        set(observation, 0, column++, value);
    }
}

FUNCTION bool terminated(ENV, PARAMETERS, const STATE& state, Rest&...) {
    return std::abs(state.x) > 2.4 || std::abs(state.angle) > 12 * M_PI / 180;
}
}

#undef FUNCTION
#undef ENV
#undef PARAMETERS
#undef STATE
