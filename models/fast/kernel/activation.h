// Elementwise functions. The forward pass saves the derivative at each element for the backward pass.
#pragma once
#include "group.h"

struct Activate {
  // In the order of Activation in operations.py.
  enum { GELU, GELU_TANH, SILU, SIGMOID, TANH, RELU, SOFTPLUS, CLAMP, EXP, LOG, SQRT, LENGTH, RECIPROCAL, ABS };

  // A function's value and its derivative at one point.
  struct Point {
    Vec value, derivative;
  };

  // The normal CDF, by formula 26.2.17 of Abramowitz and Stegun, whose error is below 1e-7.
  static INLINE Point normal(Vec x) {
    Vec density = exponential(x * x * -0.5f) * 0.398942280f;
    Vec t = 1.0f / (1.0f + 0.2316419f * absolute(x));
    Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
    Vec tail = density * series * t;
    return {x < 0.0f ? tail : 1.0f - tail, density};
  }

  static INLINE Point logistic(Vec z) {
    Vec small = exponential(-absolute(z));
    Vec large = 1.0f / (1.0f + small);
    return {z < 0.0f ? small * large : large, small * large * large};
  }

  // GELU's tanh approximation of the normal CDF. (1 + tanh u) / 2 is the logistic function of 2u.
  static INLINE Point approximate_normal(Vec x) {
    Point gate = logistic(1.595769122f * x * (1.0f + 0.044715f * x * x));
    return {gate.value, gate.derivative * (1.595769122f * (1.0f + 3 * 0.044715f * x * x))};
  }

  // x * gate(x), with its derivative by the product rule.
  static INLINE Point times_x(Vec x, Point gate) { return {x * gate.value, gate.value + x * gate.derivative}; }

  // Near 0 this uses the Taylor series, because 2 * logistic(2x) - 1 loses precision there.
  static INLINE Point tanh(Vec x) {
    Point half = logistic(2.0f * x);
    Vec series = x + x * x * x * (x * x * (2.0f / 15) - 1.0f / 3);
    return {absolute(x) < 0.1f ? series : 2.0f * half.value - 1.0f, 4.0f * half.derivative};
  }

  static INLINE Point softplus(Vec x) {
    Vec small = exponential(-absolute(x));
    Vec excess = small < 1e-3f ? small - 0.5f * small * small : logarithm(1.0f + small);
    return {(x < 0.0f ? Vec{} : x) + excess, logistic(x).value};
  }

  template <class Function>
  static void apply(Group& group, const Instruction& op, Function function) {
    Index features = op.features;
    Vec* derivatives = group.saved(op);
    for (Index p = 0; p < op.positions; p++) {
      const Vec* x = group.at(op.inputs[0])[p];
      Vec* y = group.at(op.output)[p];
      for (Index f = 0; f < features; f++) {
        Point point = function(x[f]);
        y[f] = point.value;
        if (derivatives) derivatives[p * features + f] = point.derivative;
      }
    }
  }

  static void forward(Group& group, const Instruction& op) {
    const Vec one = splat(1.0f), none{}, low = splat(float(op.low)), high = splat(float(op.high));
    auto with = [&](auto function) { apply(group, op, function); };
    switch (op.variant) {
      case GELU: return with([](Vec x) { return times_x(x, normal(x)); });
      case GELU_TANH: return with([](Vec x) { return times_x(x, approximate_normal(x)); });
      case SILU: return with([](Vec x) { return times_x(x, logistic(x)); });
      case SIGMOID: return with([](Vec x) { return logistic(x); });
      case TANH: return with([](Vec x) { return tanh(x); });
      case RELU: return with([=](Vec x) { return Point{x < 0.0f ? none : x, x > 0.0f ? one : none}; });
      case SOFTPLUS: return with([](Vec x) { return softplus(x); });
      case CLAMP:
        return with([=](Vec x) {
          Vec raised = x < low ? low : x;
          return Point{raised > high ? high : raised, (x >= low) & (x <= high) ? one : none};
        });
      case EXP:
        return with([](Vec x) {
          Vec value = x > 88.0f ? splat(INFINITY) : exponential(x);
          return Point{value, value};
        });
      case LOG: return with([](Vec x) { return Point{logarithm(x), 1.0f / x}; });
      case SQRT: return with([](Vec x) { return Point{square_root(x), 0.5f / square_root(x)}; });
      case LENGTH: return with([=](Vec x) { return Point{square_root(x), x == 0.0f ? none : 0.5f / square_root(x)}; });
      case RECIPROCAL: return with([](Vec x) { return Point{1.0f / x, -(1.0f / x) * (1.0f / x)}; });
      case ABS: return with([=](Vec x) { return Point{absolute(x), (x > 0.0f ? one : none) - (x < 0.0f ? one : none)}; });
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient), derivatives{group.saved(op), op.features};
    send(group, op, op.input_gradients[0], [=](Index p, Index f) { return dy[p][f] * derivatives[p][f]; });
  }
};
