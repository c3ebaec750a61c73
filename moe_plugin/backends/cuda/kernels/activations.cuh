// The activations and their derivatives, in fp32. What a caller does not use costs nothing.
// Limits are comparisons, because `fminf` and `fmaxf` would turn a NaN into a number.
#pragma once

#include <ptx.cuh>

enum class Function { SILU, GELU, TANH_GELU, QUICK_GELU, SITU, SQUARED_RELU };

struct Activated {
  float value, by_gate, by_up;
};

// A clamp, or for SiTU a soft cap.
struct Limit {
  float value, inverse;
};

// `LIMITED` says whether both limits apply. SiTU always has its gate's.
template <Function FUNCTION, bool GATED, bool LIMITED>
struct ActivationOf {
  static constexpr int HALVES = GATED ? 2 : 1;
  static constexpr float LOG2_E = 1.44269504f;
  Limit gate_limit, up_limit;
  float linear_offset;

  // Ungated, `gate` is all of h and `up` is ignored.
  DEVICE Activated operator()(float gate, float up) const {
    if constexpr (!GATED) return pointwise(gate);
    if constexpr (FUNCTION == Function::SITU) {
      const Activated capped = LIMITED ? softcap(up, up_limit) : Activated{up, 1, 0};
      const float linear = capped.value + linear_offset;
      const Activated z = pointwise(gate);
      return {z.value * linear, z.by_gate * linear, z.value * capped.by_gate};
    }
    const bool gate_clamped = LIMITED && gate > gate_limit.value;
    const bool up_clamped = LIMITED && fabsf(up) > up_limit.value;
    const float linear = (up_clamped ? copysignf(up_limit.value, up) : up) + linear_offset;
    const Activated z = pointwise(gate_clamped ? gate_limit.value : gate);
    return {z.value * linear, gate_clamped ? 0 : z.by_gate * linear, up_clamped ? 0 : z.value};
  }

  DEVICE Activated pointwise(float z) const {
    if constexpr (FUNCTION == Function::SQUARED_RELU) {
      const float positive = z < 0 ? 0 : z;
      return {positive * positive, 2 * positive, 0};
    } else if constexpr (FUNCTION == Function::GELU) {
      constexpr float INVERSE_SQRT_2 = 0.70710678f, INVERSE_SQRT_2PI = 0.39894228f;
      const float cdf = 0.5f + 0.5f * erff(z * INVERSE_SQRT_2);
      return {z * cdf, cdf + z * INVERSE_SQRT_2PI * ptx::exp2(z * z * (-0.5f * LOG2_E)), 0};
    } else if constexpr (FUNCTION == Function::SITU) {
      const Activated capped = softcap(z, gate_limit);
      const float s = sigmoid(z, 1), value = capped.value * s;
      return {value, capped.by_gate * s + value * (1 - s), 0};
    } else if constexpr (FUNCTION == Function::TANH_GELU) {
      constexpr float LINEAR = 1.59576912f, CUBIC = LINEAR * 0.044715f;
      const float s = sigmoid(z * (LINEAR + CUBIC * (z * z)), 1), value = z * s;
      return {value, s + (LINEAR + 3 * CUBIC * (z * z)) * (value * (1 - s)), 0};
    } else {
      constexpr float SLOPE = FUNCTION == Function::QUICK_GELU ? 1.702f : 1;
      const float s = sigmoid(z, SLOPE), value = z * s;
      return {value, s + SLOPE * value * (1 - s), 0};
    }
  }

  // Not `tanh.approx`: it is cheaper, but has no correct digits in the negative tail.
  static DEVICE float sigmoid(float z, float slope) {
    return ptx::reciprocal(1 + ptx::exp2(z * (-slope * LOG2_E)));
  }

  // A tanh made from a sigmoid loses its digits near zero, where a series takes over.
  static DEVICE Activated softcap(float z, Limit cap) {
    const float y = z * cap.inverse, near = y - y * (y * y) * (1.f / 3);
    const float far = 2 * sigmoid(y, 2) - 1, tanh = fabsf(y) < 0.0625f ? near : far;
    return {cap.value * tanh, 1 - tanh * tanh, 0};
  }
};
