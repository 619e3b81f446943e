// One group of examples, and the loops that its operations share.
#pragma once
#include "instruction.h"

// A value laid out as [position][feature]. Indexing gives the features of one position.
template <class T>
struct Positions {
  T* data;
  Index stride;
  T* operator[](Index position) const { return data + position * stride; }
};

// Up to LANES examples, one in each lane. Spare lanes of the last group repeat the last example, and get no loss.
struct Group {
  Call& call;
  const Index* examples;  // their rows in the batch
  Index count;
  Index length;  // later positions are padding in every example of the group, and are not computed
  Vec* workspace;
  float loss_scale;
  // The input whose transpose is cached in the scratch memory, and how many of its positions are there. The projections
  // of queries, keys and values have the same input, so it is transposed only once.
  View transposed{};
  Index transposed_positions = 0;

  Index example(int lane) const { return examples[least(lane, count - 1)]; }
  Index real_lanes() const { return count; }
  Positions<Vec> at(View view) const { return {workspace + view.offset, view.stride}; }
  Vec* saved(const Instruction& op) const { return op.saved == ABSENT ? nullptr : workspace + op.saved; }
  float* gradient(Index offset) const { return offset == ABSENT ? nullptr : call.gradients + offset; }

  // The scratch memory. The caller may overwrite it, so the cached transpose becomes invalid.
  Vec* scratch() {
    transposed_positions = 0;
    return call.scratch;
  }

  // Returns the value if it is in [0, limit). Otherwise it flags the call and returns 0, which is safe as an index.
  Index checked(Index value, Index limit) {
    if (value >= 0 && value < limit) return value;
    call.out_of_range = 1;
    return 0;
  }
};

// Copies each lane of x to an array in which that lane's example has `features` floats at offset(lane).
template <class Offset>
INLINE void scatter_lanes(Group& group, const Vec* x, Index features, float* to, Offset offset) {
  Vec* rows = group.scratch();
  to_rows(x, features, rows);
  for (int lane = 0; lane < group.real_lanes(); lane++) {
    memcpy(to + offset(lane), rows + lane * vectors_for(features), sizeof(float) * features);
  }
}

// The inverse of scatter_lanes: loads each example's floats into its lane of x. Spare lanes get zeros.
template <class Offset>
INLINE void gather_lanes(Group& group, const float* from, Offset offset, Index features, Vec* x) {
  Vec* rows = group.scratch();
  zero(rows, LANES * vectors_for(features));
  for (int lane = 0; lane < group.real_lanes(); lane++) {
    memcpy(rows + lane * vectors_for(features), from + offset(lane), sizeof(float) * features);
  }
  from_rows(rows, features, x);
}

INLINE bool wanted(const Sink& sink) { return sink.view.offset != ABSENT; }

// Writes term(position, feature) to the sink, or adds it if the sink accumulates.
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

// The sum of term(i) for i < count. Four independent accumulators hide the latency of an addition.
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

// The terms of a softmax's log-sum-exp, which the loss needs: the largest input and the sum of the exponentials.
struct Normalizer {
  Vec largest, sum;
};

// y = softmax(scale * x), where y may be x.
INLINE Normalizer softmax(const Vec* x, Vec* y, Index count, float scale) {
  Vec largest = x[0], sum{};
  for (Index i = 1; i < count; i++) largest = maximum(x[i], largest);
  for (Index i = 0; i < count; i++) sum += y[i] = exponential((x[i] - largest) * scale);
  Vec share = 1.0f / sum;
  for (Index i = 0; i < count; i++) y[i] *= share;
  return {largest, sum};
}
