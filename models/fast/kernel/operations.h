// The forward and backward pass of each operation, on one group of examples. The larger ones have their own files.
#pragma once
#include "group.h"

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
      gather_lanes(group, group.call.values, offset, op.features, group.at(op.output)[p]);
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

struct Weights {
  static Index row_offset(const Instruction& op, Index p) {
    return op.first_row + op.row_step * (op.first_position + p * op.position_step);
  }

  static void forward(Group& group, const Instruction& op) {
    send(group, op, Sink{op.output},
         [&](Index p, Index f) { return splat(op.weight[row_offset(op, p) + f * op.feature_step]); });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    Vec* sums = group.scratch();
    Index at_once = op.row_step ? 1 : op.positions;  // the positions that share a row
    for (Index p = 0; p < op.positions; p += at_once) {
      zero(sums, vectors_for(op.features));
      add_sums(floats(sums), {dy[p], dy.stride}, at_once, op.features);
      float* total = group.gradient(op.weight_gradient) + row_offset(op, p);
      for (Index f = 0; f < op.features; f++) total[f * op.feature_step] += floats(sums)[f];
    }
  }
};

struct Fill {
  static void forward(Group& group, const Instruction& op) {
    send(group, op, Sink{op.output}, [&](Index, Index) { return splat(float(op.shift)); });
  }

  static void backward(Group&, const Instruction&) {}
};

struct Features {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]);
    Index first = op.first_feature, step = op.feature_step;
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return x[p][first + f * step]; });
  }

  static void backward(Group& group, const Instruction& op) {
    const Sink& sink = op.input_gradients[0];
    if (!wanted(sink)) return;
    Positions<Vec> dy = group.at(op.output_gradient), dx = group.at(sink.view);
    for (Index p = 0; p < op.positions; p++) {
      if (!sink.accumulate) zero(dx[p], op.input_features);
      for (Index f = 0; f < op.features; f++) dx[p][op.first_feature + f * op.feature_step] += dy[p][f];
    }
  }
};

struct Sum {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> x = group.at(op.inputs[0]);
    send(group, op, Sink{op.output},
         [&](Index p, Index) { return sum_of(op.input_features, [=](Index f) { return x[p][f]; }); });
  }

  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    Instruction with_input_width = op;
    with_input_width.features = op.input_features;
    send(group, with_input_width, op.input_gradients[0], [=](Index p, Index) { return dy[p][0]; });
  }
};

struct Add {
  static void forward(Group& group, const Instruction& op) {
    Positions<Vec> a = group.at(op.inputs[0]), b = group.at(op.inputs[1]);
    float factor = op.factor;
    send(group, op, Sink{op.output}, [=](Index p, Index f) { return a[p][f] + factor * b[p][f]; });
  }

  // Either input's gradient may share memory with the output's. The first input's is written first, because its factor
  // is 1, so it leaves that memory unchanged.
  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> dy = group.at(op.output_gradient);
    for (int i = 0; i < 2; i++) {
      const Sink& sink = op.input_gradients[i];
      float factor = i ? op.factor : 1;
      bool already_there = sink.view.offset == op.output_gradient.offset && !sink.accumulate && factor == 1;
      if (!already_there) send(group, op, sink, [=](Index p, Index f) { return factor * dy[p][f]; });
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
  static void scale(Group& group, const Instruction& op, View from, const Sink& sink, float shift) {
    Positions<Vec> x = group.at(from);
    float factor = op.factor;
    send(group, op, sink, [=](Index p, Index f) { return x[p][f] * factor + shift; });
  }

  static void forward(Group& group, const Instruction& op) { scale(group, op, op.inputs[0], Sink{op.output}, op.shift); }

  static void backward(Group& group, const Instruction& op) {
    scale(group, op, op.output_gradient, op.input_gradients[0], 0);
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

// A function from a lane to the offset of its example's position p in the carried state.
INLINE auto carried_offset(const Group& group, const Instruction& op, Index p) {
  return [&group, &op, p](int lane) { return (group.example(lane) * op.positions + p) * op.features; };
}

struct Carried {
  static void forward(Group& group, const Instruction& op) {
    for (Index p = 0; p < op.positions; p++) {
      gather_lanes(group, group.call.carried, carried_offset(group, op, p), op.features, group.at(op.output)[p]);
    }
  }

  static void backward(Group&, const Instruction&) {}
};

struct Keep {
  static void forward(Group& group, const Instruction& op) {
    for (Index p = 0; p < op.positions; p++) {
      scatter_lanes(group, group.at(op.inputs[0])[p], op.features, group.call.carried, carried_offset(group, op, p));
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
      // Input 0 gets the gradient in the lanes where fresh is 1, and input 1 in those where it is 0.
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

// Rotary position embeddings. op.weight is a table [position][pair of a head's features][cosine, sine].
struct Rotate {
  // The backward pass is the same rotation with a direction of -1.
  static void rotate(Group& group, const Instruction& op, View from, const Sink& sink, float direction) {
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

  static void forward(Group& group, const Instruction& op) { rotate(group, op, op.inputs[0], Sink{op.output}, 1); }

  static void backward(Group& group, const Instruction& op) {
    rotate(group, op, op.output_gradient, op.input_gradients[0], -1);
  }
};

// Layer norm, or RMS norm if there is no bias. The forward pass saves each position's mean (0 for RMS norm) and
// reciprocal standard deviation.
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
        Vec value = (x[f] - mean) * scale, gradient = dy[f];
        normed[f] = value;
        gain_sums[f] += gradient * value;
        bias_sums[f] += gradient;
        along_ones += gradient * gain[f];
        along_normed += gradient * value * gain[f];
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
