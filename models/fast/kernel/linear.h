// The linear layer, in float32 or with its factors rounded to bfloat16. Weights, sums and gradients stay float32.
#pragma once
#include "group.h"
#include "product.h"

struct Linear {
  static constexpr Index POSITIONS_AT_ONCE = 24;  // rounded to bfloat16 together, then multiplied while in the cache

  static bool in_bfloat16(const Group& group) { return HAS_BFLOAT16 && group.call.bfloat16; }

  // The scratch memory after the transposed input, which stays cached there because the next layer may share it.
  static Vec* free_scratch(const Group& group, const Instruction& op) {
    return group.call.scratch + op.positions * LANES * vectors_for(op.input_features);
  }

  // result = weight times x at each position, where x has extent.k features. `pairs` is memory to round x into.
  static void multiply_in_bfloat16(Result result, Factor<Pair> weight, Positions<Vec> x, Extent extent, Vec* pairs) {
    Index terms = extent.k, width = pairs_in(terms);
    for (Index first = 0, count; first < extent.n; first += count) {
      count = even_part(extent.n - first, POSITIONS_AT_ONCE);
      for (Index p = 0; p < count; p++) {
        const Vec* from = x[first + p];
        for (Index i = 0; i < terms / 2; i++) pairs[p * width + i] = pairs_of(from[2 * i], from[2 * i + 1]);
        if (terms % 2) pairs[p * width + terms / 2] = pairs_of(from[terms - 1], Vec{});
      }
      product<Pair>(result, weight, {pairs, width, 1}, {extent.m, count, width});
      result.data += count * result.n;
    }
  }

  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]), y = group.at(op.output);
    Index inputs = op.input_features;
    Result result{y.data, 1, y.stride, false, op.bias};
    Extent extent{op.features, op.positions, inputs};
    if (!in_bfloat16(group)) return product<float>(result, {op.weight, inputs, 1}, {x.data, x.stride, 1}, extent);

    // Rounds the weight into the scratch memory, in pairs of neighboring input features.
    Index row_vectors = vectors_for(pairs_in(inputs));
    Vec *weight = group.scratch(), *end = weight;
    for (Index f = 0; f < op.features; f++) {
      for (Index i = 0; i < inputs; i += 2 * LANES) {
        const float* from = op.weight + f * inputs + i;
        *end++ = pairs_of_neighbors(load_some(from, inputs - i), load_some(from + LANES, inputs - i - LANES));
      }
    }
    multiply_in_bfloat16(result, {as_pairs(weight), row_vectors * LANES, 1}, x, extent, end);
  }

  static void backward(Group& group, const Instruction& op) {
    if (wanted(op.input_gradients[0])) send_input_gradient(group, op, op.input_gradients[0]);
    if (float* bias = group.gradient(op.bias_gradient)) {
      add_sums(bias, group.at(op.output_gradient), op.positions, op.features);
    }
    if (float* weight = group.gradient(op.weight_gradient)) add_weight_gradient(group, op, weight);
  }

  static void send_input_gradient(Group& group, const Instruction& op, const Sink& sink) {
    Positions<Vec> dy = group.at(op.output_gradient), dx = group.at(sink.view);
    Index inputs = op.input_features;
    Result result{dx.data, 1, dx.stride, bool(sink.accumulate)};
    Extent extent{inputs, op.positions, op.features};
    if (!in_bfloat16(group)) return product<float>(result, {op.weight, 1, inputs}, {dy.data, dy.stride, 1}, extent);

    if (!input_is_transposed(group, op)) group.transposed_positions = 0;
    group.transposed_positions = least(group.transposed_positions, op.positions);
    // Rounds the weight into the scratch memory, in pairs of neighboring output features.
    Vec *weight = free_scratch(group, op), *end = weight;
    for (Index f = 0; f < op.features; f += 2) {
      for (Index i = 0; i < inputs; i += LANES) {
        const float* from = op.weight + f * inputs + i;
        *end++ = pairs_of(load_some(from, inputs - i), load_some(from + inputs, f + 1 < op.features ? inputs - i : 0));
      }
    }
    multiply_in_bfloat16(result, {as_pairs(weight), 1, vectors_for(inputs) * LANES}, dy, extent, end);
  }

  static bool input_is_transposed(const Group& group, const Instruction& op) {
    View input = op.inputs[0];
    return group.transposed.offset == input.offset && group.transposed.stride == input.stride &&
           group.transposed_positions >= op.positions;
  }

  // to[feature] = x at the position p, paired with x at the next position, or with zeros if there is none.
  static void pair_positions(Positions<Vec> x, Index p, Index positions, Index features, Vec* to) {
    for (Index f = 0; f < features; f++) to[f] = pairs_of(x[p][f], p + 1 < positions ? x[p + 1][f] : Vec{});
  }

  // Adds the weight's gradient to `total`. The input is transposed so that the lanes hold features. The matrix product
  // then sums over the examples, and no sum across lanes is needed.
  // In bfloat16, a pair holds two neighboring positions.
  static void add_weight_gradient(Group& group, const Instruction& op, float* total) {
    Positions<Vec> x = group.at(op.inputs[0]), dy = group.at(op.output_gradient);
    Index inputs = op.input_features, row_vectors = vectors_for(inputs);
    Positions<Vec> rows{group.call.scratch, LANES * row_vectors};
    // A large layer takes a few positions at a time, which then stay in the cache.
    bool large = op.positions * (op.features + inputs) * sizeof(Vec) > (1 << 19);
    Index at_once = large ? least(in_bfloat16(group) ? 8 : 4, op.positions) : op.positions;
    bool transposed = !large && input_is_transposed(group, op);
    group.transposed = op.inputs[0];
    group.transposed_positions = large ? 0 : op.positions;

    // If a row of the weight is not a whole number of vectors, the sums go to padded scratch rows and are added later.
    bool in_place = inputs % LANES == 0;
    Vec* sums = in_place ? reinterpret_cast<Vec*>(total) : rows[at_once];
    Vec* pairs = rows[at_once] + (in_place ? 0 : op.features * row_vectors);
    for (Index first = 0; first < op.positions; first += at_once) {
      Index count = least(at_once, op.positions - first);
      Result result{sums, row_vectors, 1, in_place || first > 0};
      Factor<Vec> input{rows.data, 1, row_vectors, rows.stride};
      if (in_bfloat16(group)) {
        for (Index p = 0; p < count && !transposed; p += 2) {
          pair_positions(x, first + p, op.positions, inputs, pairs);
          to_rows(pairs, inputs, rows[p / 2]);
        }
        for (Index p = 0; p < count; p += 2) {
          pair_positions(dy, first + p, op.positions, op.features, pairs + p / 2 * op.features);
        }
        product<Pair>(result, {as_pairs(pairs), LANES, 1, LANES * op.features}, input,
                      {op.features, row_vectors, LANES, pairs_in(count)});
      } else {
        for (Index p = 0; p < count && !transposed; p++) to_rows(x[first + p], inputs, rows[p]);
        product<float>(result, {floats(dy[first]), LANES, 1, LANES * dy.stride}, input,
                       {op.features, row_vectors, LANES, count});
      }
    }
    for (Index f = 0; f < op.features && !in_place && op.positions; f++) {
      add_floats(total + f * inputs, floats(sums + f * row_vectors), inputs);
    }
  }
};
