// Each operation of a graph, forwards and backwards, on one group of examples.
#pragma once
#include "group.h"
#include "product.h"

struct Embed {
  enum { TOKENS, POSITIONS, HASHES };

  // Calls visit(lane, row of the table) for each field of each example at the op's position p.
  template <class Visit>
  static INLINE void each_row(Group& group, const Instruction& op, Index p, Visit visit) {
    const Call& call = group.call;
    const int64_t* indices =
        op.variant == TOKENS ? call.tokens : op.variant == HASHES ? call.hashes : call.positions;
    Index fields = op.variant == TOKENS ? call.fields : 1;
    for (int lane = 0; lane < LANES; lane++) {
      Index place = group.example(lane) * call.length + op.first_position + p * op.position_step;
      for (Index field = 0; field < fields; field++) {
        Index row = indices[place * fields + field];
        if (row != IGNORED || fields == 1) visit(lane, group.checked(row, op.table_rows));
      }
    }
  }

  static void forward(Group& group, const Instruction& op) {
    Vec* rows = group.scratch();
    Index features = op.features, row_vectors = vectors_for(features);
    for (Index p = 0; p < op.positions; p++) {
      zero(rows, LANES * row_vectors);
      each_row(group, op, p, [&](int lane, Index row) {
        add_floats(floats(rows + lane * row_vectors), op.weight + row * features, features);
      });
      from_rows(rows, features, group.at(op.output)[p]);
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Vec* rows = group.scratch();
    float* table = group.gradient(op.weight_gradient);
    Index features = op.features, row_vectors = vectors_for(features);
    for (Index p = 0; p < op.positions; p++) {
      to_rows(group.at(op.output_gradient)[p], features, rows);
      each_row(group, op, p, [&](int lane, Index row) {
        add_floats(table + row * features, floats(rows + lane * row_vectors), features);
      });
    }
  }
};

struct Values {
  static void forward(Group& group, const Instruction& op) {
    for (Index p = 0; p < op.positions; p++) {
      Index position = op.first_position + p * op.position_step;
      auto offset = [&](int lane) { return (group.example(lane) * group.call.length + position) * op.features; };
      take_in(group, group.call.values, offset, op.features, group.at(op.output)[p]);
    }
  }

  static void backward(Group&, const Instruction&) {}
};

struct AddRows {
  static Index row_offset(const Instruction& op, Index p) {
    Index row = op.first_row + op.row_step * (op.first_position + p * op.position_step);
    return (op.lookup ? op.lookup[row] : row) * op.features;
  }

  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]), y = group.at(op.output);
    Index features = op.features;
    for (Index p = 0; p < op.positions; p++) {
      const float* row = op.weight + row_offset(op, p);
      for (Index f = 0; f < features; f++) y[p][f] = x[p][f] + row[f];
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    if (float* table = group.gradient(op.weight_gradient)) {
      for (Index p = 0; p < op.positions; p++) add_sums(table + row_offset(op, p), {dy[p], 0}, 1, op.features);
    }
    send(group, op, op.input_gradients[0], [=](Index p, Index f) { return dy[p][f]; });
  }
};

struct Add {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> a = group.at(op.inputs[0]), b = group.at(op.inputs[1]);
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return a[p][f] + b[p][f]; });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    for (int i = 0; i < 2; i++) {
      const Sink& sink = op.input_gradients[i];
      bool already_there = sink.view.offset == op.output_gradient.offset;
      if (!already_there) send(group, op, sink, [=](Index p, Index f) { return dy[p][f]; });
    }
  }
};

struct Multiply {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> a = group.at(op.inputs[0]), b = group.at(op.inputs[1]);
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return a[p][f] * b[p][f]; });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    for (int i = 0; i < 2; i++) {
      Positions<Vec> other = group.at(op.inputs[1 - i]);
      send(group, op, op.input_gradients[i], [=](Index p, Index f) { return dy[p][f] * other[p][f]; });
    }
  }
};

struct Scale {
  static void scale(Group& group, const Instruction& op, View from, const Sink& sink) {
    Positions<Vec> x = group.at(from);
    float factor = op.factor;
    send(group, op, sink, [=](Index p, Index f) { return x[p][f] * factor; });
  }

  static void forward(Group& group, const Instruction& op) { scale(group, op, op.inputs[0], Sink{op.output}); }

  static void backward(Group& group, const Instruction& op) {
    scale(group, op, op.output_gradient, op.input_gradients[0]);
  }
};

struct Transpose {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]);
    Index first = op.first_position, step = op.position_step;
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return x[f][first + p * step]; });
  }

  static void backward(Group& group, const Instruction& op) {
    const Sink& sink = op.input_gradients[0];
    if (!wanted(sink)) return;
    Positions<Vec> dy = group.at(op.output_gradient), dx = group.at(sink.view);
    bool leaves_gaps = op.positions < op.input_features, adds = sink.accumulate;
    for (Index f = 0; f < op.features; f++) {
      if (leaves_gaps && !adds) zero(dx[f], op.input_features);
      Vec* to = dx[f] + op.first_position;
      for (Index p = 0; p < op.positions; p++, to += op.position_step) *to = adds ? *to + dy[p][f] : dy[p][f];
    }
  }
};

// Where an example's position lies in the carried state.
INLINE auto carried_offset(const Group& group, const Instruction& op, Index p) {
  return [&group, &op, p](int lane) { return (group.example(lane) * op.positions + p) * op.features; };
}

struct Carried {
  static void forward(Group& group, const Instruction& op) {
    for (Index p = 0; p < op.positions; p++) {
      take_in(group, group.call.carried, carried_offset(group, op, p), op.features, group.at(op.output)[p]);
    }
  }

  static void backward(Group&, const Instruction&) {}
};

struct Keep {
  static void forward(Group& group, const Instruction& op) {
    for (Index p = 0; p < op.positions; p++) {
      hand_out(group, group.at(op.inputs[0])[p], op.features, group.call.carried, carried_offset(group, op, p));
    }
  }

  static void backward(Group&, const Instruction&) {}
};

struct Choose {
  static Bits fresh_lanes(const Group& group) {
    Bits fresh{};
    for (int lane = 0; lane < LANES; lane++) fresh[lane] = group.call.fresh[group.example(lane)];
    return fresh;
  }

  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> a = group.at(op.inputs[0]), b = group.at(op.inputs[1]);
    Bits fresh = fresh_lanes(group);
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return fresh != 0 ? a[p][f] : b[p][f]; });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    Bits fresh = fresh_lanes(group);
    for (int i = 0; i < 2; i++) {
      send(group, op, op.input_gradients[i], [=](Index p, Index f) { return fresh != i ? dy[p][f] : Vec{}; });
    }
  }
};

struct Join {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> a = group.at(op.inputs[0]), b = group.at(op.inputs[1]);
    Index first = op.input_features;
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return f < first ? a[p][f] : b[p][f - first]; });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    Instruction part = op;
    for (Index i = 0, start = 0; i < 2; i++, start += op.input_features) {
      part.features = i == 0 ? op.input_features : op.features - op.input_features;
      send(group, part, op.input_gradients[i], [=](Index p, Index f) { return dy[p][start + f]; });
    }
  }
};

// Its weight is the cosine and the sine of each pair of a head, by position.
struct Rotate {
  // The backward pass is the turn in the other direction.
  static void turn(Group& group, const Instruction& op, View from, const Sink& sink, float direction) {
    if (!wanted(sink)) return;
    Index size = op.features / op.heads;
    for (Index p = 0; p < op.positions; p++) {
      const float* table = op.weight + (op.first_position + p * op.position_step) * size;
      const Vec* x = group.at(from)[p];
      Vec* y = group.at(sink.view)[p];
      for (Index head = 0; head < op.heads; head++, x += size, y += size) {
        for (Index f = 0; f < size; f += 2) {
          float cosine = table[f], sine = direction * table[f + 1];
          Vec first = x[f] * cosine - x[f + 1] * sine, second = x[f] * sine + x[f + 1] * cosine;
          y[f] = sink.accumulate ? y[f] + first : first;
          y[f + 1] = sink.accumulate ? y[f + 1] + second : second;
        }
      }
    }
  }

  static void forward(Group& group, const Instruction& op) { turn(group, op, op.inputs[0], Sink{op.output}, 1); }

  static void backward(Group& group, const Instruction& op) {
    turn(group, op, op.output_gradient, op.input_gradients[0], -1);
  }
};

struct Linear {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]), y = group.at(op.output);
    product<float>({y.data, 1, y.stride, false, op.bias}, {op.weight, op.input_features, 1}, {x.data, x.stride, 1},
                   {op.features, op.positions, op.input_features});
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    if (const Sink& sink = op.input_gradients[0]; wanted(sink)) {
      Positions<Vec> dx = group.at(sink.view);
      product<float>({dx.data, 1, dx.stride, bool(sink.accumulate)}, {op.weight, 1, op.input_features},
                     {dy.data, dy.stride, 1}, {op.input_features, op.positions, op.features});
    }
    if (float* bias = group.gradient(op.bias_gradient)) add_sums(bias, dy, op.positions, op.features);
    if (float* weight = group.gradient(op.weight_gradient)) add_weight_gradient(group, op, weight);
  }

  // With the input transposed, the examples are terms of the product, and no sum across lanes is left to do.
  static void add_weight_gradient(Group& group, const Instruction& op, float* total) {
    Positions<Vec> x = group.at(op.inputs[0]), dy = group.at(op.output_gradient);
    Index row_vectors = vectors_for(op.input_features);
    Positions<Vec> rows{group.call.scratch, LANES * row_vectors};
    // A large layer takes a few positions at a time, which then stay in the cache.
    bool large = op.positions * (op.features + op.input_features) * sizeof(Vec) > (1 << 19);
    Index at_once = large ? least(4, op.positions) : op.positions;
    const Instruction* last = large ? nullptr : group.transposed;
    bool transposed = last && last->inputs[0].offset == op.inputs[0].offset && last->inputs[0].stride == x.stride &&
                      last->positions >= op.positions;
    group.transposed = large ? nullptr : &op;

    // Rows that end within a vector cannot be summed in place.
    bool in_place = op.input_features % LANES == 0;
    Vec* sums = in_place ? reinterpret_cast<Vec*>(total) : rows[at_once];
    for (Index first = 0; first < op.positions; first += at_once) {
      Index count = least(at_once, op.positions - first);
      for (Index p = 0; p < count && !transposed; p++) to_rows(x[first + p], op.input_features, rows[p]);
      product<float>({sums, row_vectors, 1, in_place || first > 0}, {floats(dy[first]), LANES, 1, LANES * dy.stride},
                     {rows.data, 1, row_vectors, rows.stride}, {op.features, row_vectors, LANES, count});
    }
    for (Index f = 0; f < op.features && !in_place; f++) {
      add_floats(total + f * op.input_features, floats(sums + f * row_vectors), op.input_features);
    }
  }
};

// It saves the mean and the reciprocal deviation of each position. Without a bias it is RMS norm, whose mean is 0.
struct Norm {
  static void forward(Group& group, const Instruction& op) {
    Index features = op.features;
    const float *gain = op.weight, *bias = op.bias;
    float share = 1.0f / features;
    Vec* saved = group.saved(op);
    for (Index p = 0; p < op.positions; p++) {
      const Vec* x = group.at(op.inputs[0])[p];
      Vec* y = group.at(op.output)[p];
      Vec mean = bias ? sum_of(features, [=](Index f) { return x[f]; }) * share : Vec{};
      Vec variance = sum_of(features, [=](Index f) { return (x[f] - mean) * (x[f] - mean); }) * share;
      Vec scale = 1.0f / square_root(variance + float(op.eps));
      for (Index f = 0; f < features; f++) y[f] = (x[f] - mean) * scale * gain[f] + (bias ? bias[f] : 0.0f);
      if (saved) {
        saved[2 * p] = mean;
        saved[2 * p + 1] = scale;
      }
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Index features = op.features;
    const float* gain = op.weight;
    const Sink& sink = op.input_gradients[0];
    bool accumulate = sink.accumulate;
    Vec* gain_sums = group.scratch();
    Vec* bias_sums = gain_sums + features;
    Vec* normed = bias_sums + features;
    zero(gain_sums, 2 * features);
    for (Index p = 0; p < op.positions; p++) {
      const Vec *x = group.at(op.inputs[0])[p], *dy = group.at(op.output_gradient)[p];
      Vec mean = group.saved(op)[2 * p], scale = group.saved(op)[2 * p + 1];
      Vec along_ones{}, along_normed{};
      for (Index f = 0; f < features; f++) {
        Vec value = (x[f] - mean) * scale, slope = dy[f];
        normed[f] = value;
        gain_sums[f] += slope * value;
        bias_sums[f] += slope;
        along_ones += slope * gain[f];
        along_normed += slope * value * gain[f];
      }
      if (!wanted(sink)) continue;
      along_ones *= op.bias ? 1.0f / features : 0.0f;
      along_normed *= 1.0f / features;
      Vec* dx = group.at(sink.view)[p];
      for (Index f = 0; f < features; f++) {
        Vec term = (dy[f] * gain[f] - along_ones - normed[f] * along_normed) * scale;
        dx[f] = accumulate ? dx[f] + term : term;
      }
    }
    if (float* total = group.gradient(op.weight_gradient)) add_sums(total, {gain_sums, 0}, 1, features);
    if (float* total = group.gradient(op.bias_gradient)) add_sums(total, {bias_sums, 0}, 1, features);
  }
};

// x times a gate, or a sigmoid, which is the gate alone. It saves the slope at each x.
struct Activate {
  enum { GELU, GELU_TANH, SILU, SIGMOID };

  struct Gate {
    Vec value, slope;
  };

  // The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun, which errs by under 1e-7.
  static INLINE Gate exact(Vec x) {
    Vec density = exponential(x * x * -0.5f) * 0.398942280f;
    Vec t = 1.0f / (1.0f + 0.2316419f * (Vec)((Bits)x & 0x7fffffff));
    Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
    Vec tail = density * series * t;
    return {x < 0.0f ? tail : 1.0f - tail, density};
  }

  static INLINE Gate logistic(Vec z) {
    Vec small = exponential(z < 0.0f ? z : -z);
    Vec large = 1.0f / (1.0f + small);
    return {z < 0.0f ? small * large : large, small * large * large};
  }

  // (1 + tanh u) / 2 is the logistic function of 2u.
  static INLINE Gate with_tanh(Vec x) {
    Gate gate = logistic(1.595769122f * x * (1.0f + 0.044715f * x * x));
    return {gate.value, gate.slope * (1.595769122f * (1.0f + 3 * 0.044715f * x * x))};
  }

  template <Gate (*gate_at)(Vec), bool TIMES_X = true>
  static void forward_with(Group& group, const Instruction& op) {
    Index features = op.features;
    Vec* slopes = group.saved(op);
    for (Index p = 0; p < op.positions; p++) {
      const Vec* inputs = group.at(op.inputs[0])[p];
      Vec* y = group.at(op.output)[p];
      for (Index f = 0; f < features; f++) {
        Vec x = inputs[f];
        Gate gate = gate_at(x);
        y[f] = TIMES_X ? x * gate.value : gate.value;
        if (slopes) slopes[p * features + f] = TIMES_X ? gate.value + x * gate.slope : gate.slope;
      }
    }
  }

  static void forward(Group& group, const Instruction& op) {
    if (op.variant == GELU) forward_with<exact>(group, op);
    if (op.variant == GELU_TANH) forward_with<with_tanh>(group, op);
    if (op.variant == SILU) forward_with<logistic>(group, op);
    if (op.variant == SIGMOID) forward_with<logistic, false>(group, op);
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient), slopes{group.saved(op), op.features};
    send(group, op, op.input_gradients[0], [=](Index p, Index f) { return dy[p][f] * slopes[p][f]; });
  }
};

// It saves the attention weights, as [head][query][key].
struct Attend {
  static Index visible_keys(const Instruction& op, Index query) {
    Index position = op.first_position + query * op.position_step;
    return op.causal ? least(op.keys, position - op.first_key + 1) : op.keys;
  }

  // The scores are still to be multiplied by `scale`.
  static void subtract_distances(const Instruction& op, Index head, Index query, Vec* scores, Index keys, float scale) {
    float slope = std::exp2(-8.0f * (head + 1) / op.heads) / scale;
    Index own = op.first_position + query * op.position_step - op.first_key;
    for (Index key = 0; key < keys; key++) scores[key] -= slope * (key < own ? own - key : key - own);
  }

  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> q = group.at(op.inputs[0]), k = group.at(op.inputs[1]), v = group.at(op.inputs[2]);
    Positions<Vec> y = group.at(op.output);
    Index size = op.features / op.heads, queries = op.positions;
    Index keys = visible_keys(op, queries - 1);  // in decoding, the later ones are not there yet
    float scale = 1 / std::sqrt(float(size));
    for (Index head = 0, at = 0; head < op.heads; head++, at += size) {
      Positions<Vec> weights{group.saved(op) ? group.saved(op) + head * queries * keys : group.scratch(), keys};
      product<Vec>({weights.data, keys, 1}, {q.data + at, q.stride, 1}, {k.data + at, k.stride, 1},
                   {queries, keys, size});
      for (Index query = 0; query < queries; query++) {
        Index visible = visible_keys(op, query);
        if (op.alibi) subtract_distances(op, head, query, weights[query], visible, scale);
        softmax(weights[query], weights[query], visible, scale);
        zero(weights[query] + visible, keys - visible);
      }
      product<Vec>({y.data + at, 1, y.stride}, {v.data + at, 1, v.stride}, {weights.data, keys, 1},
                   {size, queries, keys});
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> q = group.at(op.inputs[0]), k = group.at(op.inputs[1]), v = group.at(op.inputs[2]);
    Positions<Vec> dy = group.at(op.output_gradient);
    Index size = op.features / op.heads, queries = op.positions;
    Index keys = visible_keys(op, queries - 1);
    float scale = 1 / std::sqrt(float(size));
    Positions<Vec> slopes{group.scratch(), keys};
    for (Index head = 0, at = 0; head < op.heads; head++, at += size) {
      Positions<Vec> weights{group.saved(op) + head * queries * keys, keys};
      // An input's gradient is a weighted sum of the rows of x.
      auto send_mixture = [&](const Sink& sink, Positions<Vec> x, Factor<Vec> mixture, Index rows, Index terms) {
        if (!wanted(sink)) return;
        Positions<Vec> to = group.at(sink.view);
        product<Vec>({to.data + at, 1, to.stride, bool(sink.accumulate)}, {x.data + at, 1, x.stride}, mixture,
                     {size, rows, terms});
      };
      send_mixture(op.input_gradients[2], dy, {weights.data, 1, keys}, keys, queries);

      product<Vec>({slopes.data, keys, 1}, {dy.data + at, dy.stride, 1}, {v.data + at, v.stride, 1},
                   {queries, keys, size});
      for (Index query = 0; query < queries; query++) {
        Vec *slope = slopes[query], *weight = weights[query];
        Vec mean = sum_of(keys, [=](Index key) { return slope[key] * weight[key]; });
        for (Index key = 0; key < keys; key++) slope[key] = (slope[key] - mean) * weight[key] * scale;
      }
      send_mixture(op.input_gradients[0], k, {slopes.data, keys, 1}, queries, keys);
      send_mixture(op.input_gradients[1], q, {slopes.data, 1, keys}, keys, queries);
    }
  }
};
