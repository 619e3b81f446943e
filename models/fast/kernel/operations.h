// Each operation of a graph, forwards and backwards, on one group of examples.
#pragma once
#include "instruction.h"
#include "product.h"

template <class T>
struct Positions {
  T* data;
  Index stride;
  T* operator[](Index position) const { return data + position * stride; }
};

// LANES examples. Spare lanes of the last group repeat the last example, and get no loss.
struct Group {
  Call& call;
  Index first_example;
  Vec* workspace;
  float loss_scale;
  // The input whose rows the scratch memory holds. Queries, keys and values share one.
  const Instruction* transposed = nullptr;

  Index example(int lane) const { return least(first_example + lane, call.examples - 1); }
  Index real_lanes() const { return least(LANES, call.examples - first_example); }
  Positions<Vec> at(View view) const { return {workspace + view.offset, view.stride}; }
  Vec* saved(const Instruction& op) const { return op.saved == ABSENT ? nullptr : workspace + op.saved; }
  float* gradient(Index offset) const { return offset == ABSENT ? nullptr : call.gradients + offset; }

  Vec* scratch() {
    transposed = nullptr;
    return call.scratch;
  }

  Index checked(Index value, Index limit) {
    if (value >= 0 && value < limit) return value;
    call.out_of_range = 1;
    return 0;
  }
};

INLINE bool wanted(const Sink& sink) { return sink.view.offset != ABSENT; }

// sink = term(position, feature), or += that.
template <class Term>
INLINE void send(Group& group, const Instruction& op, const Sink& sink, Term term) {
  if (!wanted(sink)) return;
  Positions<Vec> to = group.at(sink.view);
  Index features = op.features;
  bool accumulate = sink.accumulate;
  for (Index p = 0; p < op.positions; p++) {
    for (Index f = 0; f < features; f++) to[p][f] = accumulate ? to[p][f] + term(p, f) : term(p, f);
  }
}

// total[feature] += the sum of x over positions and lanes.
INLINE void add_sums(float* total, Positions<Vec> x, Index positions, Index features) {
  add_lane_sums(total, features, [=](Index f) {
    Vec sum{};
    for (Index p = 0; p < positions; p++) sum += x[p][f];
    return sum;
  });
}

struct Embed {
  // Calls visit(lane, row of the table) for each field of each example at the op's position p.
  template <class Visit>
  static INLINE void each_row(Group& group, const Instruction& op, Index p, Visit visit) {
    const Call& call = group.call;
    const int64_t* indices = op.code == EMBED_TOKENS ? call.tokens : call.positions;
    Index fields = op.code == EMBED_TOKENS ? call.fields : 1;
    for (int lane = 0; lane < LANES; lane++) {
      Index place = group.example(lane) * call.length + op.first_position + p * op.position_step;
      for (Index field = 0; field < fields; field++) {
        visit(lane, group.checked(indices[place * fields + field], op.table_rows));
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

struct AddRows {
  static Index row_offset(const Instruction& op, Index p) {
    return (op.first_row + op.row_step * (op.first_position + p * op.position_step)) * op.features;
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

// The sum of term(i), in four chains that do not wait for each other.
template <class Term>
INLINE Vec sum_of(Index count, Term term) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    UNROLLED for (int chain = 0; chain < 4; chain++) sums[chain] += term(i + chain);
  }
  for (; i < count; i++) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// It saves the mean and the reciprocal deviation of each position.
struct LayerNorm {
  static void forward(Group& group, const Instruction& op) {
    Index features = op.features;
    const float *gain = op.weight, *bias = op.bias;
    float share = 1.0f / features;
    Vec* saved = group.saved(op);
    for (Index p = 0; p < op.positions; p++) {
      const Vec* x = group.at(op.inputs[0])[p];
      Vec* y = group.at(op.output)[p];
      Vec mean = sum_of(features, [=](Index f) { return x[f]; }) * share;
      Vec variance = sum_of(features, [=](Index f) { return (x[f] - mean) * (x[f] - mean); }) * share;
      Vec scale = 1.0f / square_root(variance + float(op.eps));
      for (Index f = 0; f < features; f++) y[f] = (x[f] - mean) * scale * gain[f] + bias[f];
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
      along_ones *= 1.0f / features;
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

// x times a gate. It saves the slope at each x.
struct Gelu {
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

  // (1 + tanh u) / 2 is the logistic function of 2u.
  static INLINE Gate with_tanh(Vec x) {
    Vec z = 1.595769122f * x * (1.0f + 0.044715f * x * x);
    Vec small = exponential(z < 0.0f ? z : -z);
    Vec large = 1.0f / (1.0f + small);
    Vec z_slope = 1.595769122f * (1.0f + 3 * 0.044715f * x * x);
    return {z < 0.0f ? small * large : large, small * large * large * z_slope};
  }

  template <Gate (*gate_at)(Vec)>
  static void forward_with(Group& group, const Instruction& op) {
    Index features = op.features;
    Vec* slopes = group.saved(op);
    for (Index p = 0; p < op.positions; p++) {
      const Vec* inputs = group.at(op.inputs[0])[p];
      Vec* y = group.at(op.output)[p];
      for (Index f = 0; f < features; f++) {
        Vec x = inputs[f];
        Gate gate = gate_at(x);
        y[f] = x * gate.value;
        if (slopes) slopes[p * features + f] = gate.value + x * gate.slope;
      }
    }
  }

  static void forward(Group& group, const Instruction& op) {
    op.code == GELU ? forward_with<exact>(group, op) : forward_with<with_tanh>(group, op);
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient), slopes{group.saved(op), op.features};
    send(group, op, op.input_gradients[0], [=](Index p, Index f) { return dy[p][f] * slopes[p][f]; });
  }
};

// x = softmax(scale * x), in place or not. Returns what the loss needs of it.
struct Normalizer {
  Vec largest, sum;
};

INLINE Normalizer softmax(const Vec* x, Vec* y, Index count, float scale) {
  Vec largest = x[0], sum{};
  for (Index i = 1; i < count; i++) largest = maximum(x[i], largest);
  for (Index i = 0; i < count; i++) sum += y[i] = exponential((x[i] - largest) * scale);
  Vec share = 1.0f / sum;
  for (Index i = 0; i < count; i++) y[i] *= share;
  return {largest, sum};
}

// It saves the attention weights, as [head][query][key].
struct Attend {
  static Index visible_keys(const Instruction& op, Index query) {
    Index position = op.first_position + query * op.position_step;
    return op.causal ? least(op.keys, position - op.first_key + 1) : op.keys;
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

// A target's weight in the loss, before all are scaled to sum to 1. An answer past the last has none.
INLINE float target_weight(const Call& call, Index example, Index answer, Index readout) {
  constexpr int64_t NO_LOSS = -100;
  Index place = example * call.answers + answer;
  if (answer >= call.answers || call.targets[place * call.readouts + readout] == NO_LOSS) return 0;
  return call.weights ? call.weights[place] : 1;
}

// Forwards it hands the logits out. Backwards it is the cross-entropy.
struct Readout {
  static void forward(Group& group, const Instruction& op) {
    const Call& call = group.call;
    if (!call.logits) return;
    Vec* rows = group.scratch();
    for (Index p = 0; p < op.positions; p++) {
      to_rows(group.at(op.inputs[0])[p], op.features, rows);
      for (int lane = 0; lane < group.real_lanes(); lane++) {
        Index place = (op.readout * call.examples + group.example(lane)) * call.answers + op.first_answer + p;
        memcpy(call.logits + place * op.features, rows + lane * vectors_for(op.features), sizeof(float) * op.features);
      }
    }
  }

  static void backward(Group& group, const Instruction& op) {
    Call& call = group.call;
    Index classes = op.features / call.ahead;
    for (Index p = 0; p < op.positions; p++) {
      for (Index ahead = 0; ahead < call.ahead; ahead++) {
        const Vec* logits = group.at(op.inputs[0])[p] + ahead * classes;
        Vec* slopes = group.at(op.input_gradients[0].view)[p] + ahead * classes;
        Normalizer normalizer = softmax(logits, slopes, classes, 1);
        Vec weights{};
        for (int lane = 0; lane < group.real_lanes(); lane++) {
          Index example = group.example(lane), answer = p + ahead;
          float weight = target_weight(call, example, answer, op.readout);
          if (weight == 0) continue;
          Index place = (example * call.answers + answer) * call.readouts + op.readout;
          Index target = group.checked(call.targets[place], classes);
          float surprise = normalizer.largest[lane] - logits[target][lane] + std::log(normalizer.sum[lane]);
          weights[lane] = weight * group.loss_scale;
          call.loss += weights[lane] * surprise;
          slopes[target][lane] -= 1;
        }
        for (Index i = 0; i < classes; i++) slopes[i] *= weights;
      }
    }
  }
};
