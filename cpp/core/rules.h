// The optimizers' maths, for every instruction set and for CUDA.
//
// A rule's members are its scalars, in the order of its twin in
// jaxopt_kernels/reference/rules.py. `step` takes a gradient g and a parameter p, advances the
// state, and returns the update.
#pragma once

#include <type_traits>

#include "core/lanes.h"
#include "core/power.h"

namespace jk {
inline namespace JK_TARGET {

// An infinite parameter that has no decay must not become 0 * inf.
template <class V>
JK_INLINE V add_decay(V direction, V p, float weight_decay) {
  return is_zero(weight_decay) ? direction : direction + weight_decay * p;
}

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = 0;
  float learning_rate;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* /*state*/) const {
    return -learning_rate * g;
  }
};

struct Momentum {
  static constexpr const char* kName = "momentum";
  static constexpr int kSlots = 1;
  float learning_rate, momentum, nesterov;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* state) const {
    const V trace = state[0] = g + momentum * state[0];
    return -learning_rate * (is_zero(nesterov) ? trace : g + momentum * trace);
  }
};

struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr int kSlots = 2;
  float learning_rate, weight_decay, b1, one_minus_b1, b2, one_minus_b2, eps, eps_root;
  float mu_weight, gradient_weight, nu_weight, nesterov;

  template <class V>
  JK_INLINE V step(V g, V p, V* state) const {
    const V mu = state[0] = one_minus_b1 * g + b1 * state[0];
    const V nu = state[1] = one_minus_b2 * (g * g) + b2 * state[1];
    const V mu_hat = is_zero(nesterov) ? mu_weight * mu : mu_weight * mu + gradient_weight * g;
    const V direction = quotient(mu_hat, square_root(nu_weight * nu + eps_root) + eps);
    return -learning_rate * add_decay(direction, p, weight_decay);
  }
};

struct Lion {
  static constexpr const char* kName = "lion";
  static constexpr int kSlots = 1;
  float learning_rate, weight_decay, b1, one_minus_b1, b2, one_minus_b2;

  template <class V>
  JK_INLINE V step(V g, V p, V* state) const {
    const V direction = sign(one_minus_b1 * g + b1 * state[0]);
    state[0] = one_minus_b2 * g + b2 * state[0];
    return -learning_rate * add_decay(direction, p, weight_decay);
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr int kSlots = 1;
  float learning_rate, eps;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* state) const {
    const V sum = state[0] = g * g + state[0];
    return -learning_rate * (sum > 0.0F ? quotient(g, square_root(sum + eps)) : 0.0F * g);
  }
};

// The slots are nu, then mu if the rule is centered, then the trace if it has momentum. `centered`
// is 0 if the rule is not centered. Otherwise it is 1 + r, where r * mu^2 is the least variance
// that the stored state can resolve. A smaller variance is raised to that.
template <int kArrays>
struct Rmsprop {
  static constexpr const char* kName = "rmsprop";
  static constexpr int kSlots = kArrays;
  float learning_rate, decay, one_minus_decay, correction, eps, eps_root;
  float centered, momentum, nesterov;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* state) const {
    const bool has_mu = kSlots == 3 || (kSlots == 2 && !is_zero(centered));
    const V nu = state[0] = one_minus_decay * (g * g) + decay * state[0];
    V variance = correction * nu;
    if (has_mu) {
      const V mu_hat = correction * (state[1] = one_minus_decay * g + decay * state[1]);
      variance -= mu_hat * mu_hat;
      const V least = (centered - 1.0F) * (mu_hat * mu_hat);
      variance = variance < least ? least : variance;
    }
    const V update = -learning_rate * quotient(g, square_root(variance + eps_root) + eps);
    if (kSlots == (has_mu ? 2 : 1)) return update;
    const V trace = state[kSlots - 1] = update + momentum * state[kSlots - 1];
    return is_zero(nesterov) ? trace : update + momentum * trace;
  }
};

struct Ftrl {
  static constexpr const char* kName = "ftrl";
  static constexpr int kSlots = 2;
  float learning_rate, l1, l2, exponent;

  template <class V>
  JK_INLINE V step(V g, V p, V* state) const {
    if (learning_rate == 0.0F) return V{};  // The rule divides by it.
    const float inverse_rate = 1.0F / learning_rate;
    const V before = power(state[0], exponent);
    const V after = power(state[0] = state[0] + g * g, exponent);
    const V z = state[1] = state[1] + (g - (after - before) * inverse_rate * p);
    const V target = quotient(sign(z) * l1 - z, after * inverse_rate + 2.0F * l2);
    return (magnitude(z) <= l1 ? V{} : target) - p;
  }
};

// Its "parameter" is a running average or total, and its "gradient" the next value.
struct Average {
  static constexpr const char* kName = "average";
  static constexpr int kSlots = 0;
  float added, dropped;

  template <class V>
  JK_INLINE V step(V g, V p, V* /*state*/) const {
    return add_decay(added * g, p, -dropped);
  }
};

// Returns x / (sqrt(sum) + eps), or 0 where that divisor is 0. With an eps of 0, an element that
// has never had a gradient must stay where it is, and not become NaN.
template <class V>
JK_INLINE V over_root(V x, V sum, float eps) {
  const V divisor = square_root(sum) + eps;
  return divisor == 0.0F ? V{} : quotient(x, divisor);
}

struct SparseAdam {
  static constexpr const char* kName = "sparseadam";
  static constexpr int kSlots = 2;
  float step_size, b1, one_minus_b1, b2, one_minus_b2, eps, nesterov;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* state) const {
    const V mu = state[0] = one_minus_b1 * g + b1 * state[0];
    const V nu = state[1] = one_minus_b2 * (g * g) + b2 * state[1];
    return -step_size * over_root(nesterov != 0.0F ? one_minus_b1 * g + b1 * mu : mu, nu, eps);
  }
};

struct SparseAdagrad {
  static constexpr const char* kName = "sparseadagrad";
  static constexpr int kSlots = 1;
  float learning_rate, eps;

  template <class V>
  JK_INLINE V step(V g, V /*p*/, V* state) const {
    const V sum = state[0] = g * g + state[0];
    return -learning_rate * over_root(g, sum, eps);
  }
};

// Its state is one number for each row, so it takes three calls: `measure` on every element,
// `advance` on the row's mean of that, and `step` on every element with the resulting rate.
struct RowwiseAdagrad {
  static constexpr const char* kName = "rowwiseadagrad";
  static constexpr int kSlots = 1;
  float learning_rate, eps, weight_decay, decoupled_decay;

  template <class V>
  [[nodiscard]] JK_INLINE V measure(V g, V p) const {
    const V x = add_decay(g, p, weight_decay);
    return x * x;
  }

  JK_INLINE float advance(float mean_square, float& sum) const {
    sum += mean_square;
    return over_root(1.0F, sum, eps);
  }

  template <class V>
  [[nodiscard]] JK_INLINE V step(V g, V p, float rate) const {
    return -learning_rate * add_decay(rate * add_decay(g, p, weight_decay), p, decoupled_decay);
  }
};

template <class Rule>
inline constexpr bool kIsRowwise = std::is_same_v<Rule, RowwiseAdagrad>;

template <class... Rules>
struct RuleList {};

// Each back end lists its kernels in this order, so a rule's position is its kernel's index.
using DenseRules =
    RuleList<Sgd, Momentum, Adam, Lion, Adagrad, Ftrl, Rmsprop<1>, Rmsprop<2>, Rmsprop<3>, Average>;
using SparseRules = RuleList<Sgd, SparseAdam, SparseAdagrad, Ftrl, RowwiseAdagrad>;

}  // namespace JK_TARGET
}  // namespace jk
