// Attention, a block of queries at a time. A causal block computes only the keys that its last query sees.
#pragma once
#include "group.h"
#include "product.h"

// If the program reserves room, the forward pass saves the attention weights as [head][query][key]. Otherwise the
// backward pass recomputes them.
struct Attend {
  static constexpr Index QUERIES_AT_ONCE = 12;

  // Up to QUERIES_AT_ONCE consecutive queries of one head.
  struct Block {
    Index head, first, queries;
    Index keys;  // how many keys the last query sees. In decoding, the later ones do not exist yet
    Index size, at;  // the head's width, and its first feature
    float scale;
    Positions<Vec> weights;
  };

  static Index visible_keys(const Instruction& op, Index query) {
    Index position = op.first_position + query * op.position_step;
    return op.causal ? least(op.keys, position - op.first_key + 1) : op.keys;
  }

  static Block block_at(Group& group, const Instruction& op, Index head, Index first) {
    Index queries = least(QUERIES_AT_ONCE, op.positions - first), size = op.features / op.heads;
    Index keys = visible_keys(op, first + queries - 1);
    Vec* weights = group.saved(op) ? group.saved(op) + (head * op.positions + first) * op.keys : group.scratch();
    return {head, first, queries, keys, size, head * size, 1 / std::sqrt(float(size)), {weights, keys}};
  }

  // Applies ALiBi. The softmax multiplies the scores by block.scale later, so the slope is divided by it here.
  static void subtract_distances(const Instruction& op, const Block& block, Index query, Index keys) {
    float slope = std::exp2(-8.0f * (block.head + 1) / op.heads) / block.scale;
    Index own = op.first_position + (block.first + query) * op.position_step - op.first_key;
    for (Index key = 0; key < keys; key++) block.weights[query][key] -= slope * (key < own ? own - key : key - own);
  }

  // result[query][key] = the dot product of a[query] and b[key], over the features of the block's head.
  static void dot_products(const Block& block, Positions<Vec> result, Positions<Vec> a, Positions<Vec> b) {
    product<Vec>({result.data, result.stride, 1}, {a[block.first] + block.at, a.stride, 1},
                 {b.data + block.at, b.stride, 1}, {block.queries, block.keys, block.size});
  }

  static void compute_weights(Group& group, const Instruction& op, const Block& block) {
    dot_products(block, block.weights, group.at(op.inputs[0]), group.at(op.inputs[1]));
    for (Index query = 0; query < block.queries; query++) {
      Index visible = visible_keys(op, block.first + query);
      if (op.alibi) subtract_distances(op, block, query, visible);
      softmax(block.weights[query], block.weights[query], visible, block.scale);
      zero(block.weights[query] + visible, block.keys - visible);
    }
  }

  // sink[query] = the sum over the keys of mixture[query][key] * x[key], or += that.
  static void mix_for_queries(Group& group, const Block& block, Sink sink, Positions<Vec> x, Positions<Vec> mixture) {
    if (!wanted(sink)) return;
    Positions<Vec> to = group.at(sink.view);
    product<Vec>({to[block.first] + block.at, 1, to.stride, bool(sink.accumulate)}, {x.data + block.at, 1, x.stride},
                 {mixture.data, mixture.stride, 1}, {block.size, block.queries, block.keys});
  }

  // sink[key] = the sum over the queries of mixture[query][key] * x[query], or += that.
  static void mix_for_keys(Group& group, const Block& block, Sink sink, Positions<Vec> x, Positions<Vec> mixture) {
    if (!wanted(sink)) return;
    Positions<Vec> to = group.at(sink.view);
    product<Vec>({to.data + block.at, 1, to.stride, bool(sink.accumulate)}, {x[block.first] + block.at, 1, x.stride},
                 {mixture.data, 1, mixture.stride}, {block.size, block.keys, block.queries});
  }

  static void forward(Group& group, const Instruction& op) {
    for (Index head = 0; head < op.heads; head++) {
      for (Index first = 0; first < op.positions; first += QUERIES_AT_ONCE) {
        Block block = block_at(group, op, head, first);
        compute_weights(group, op, block);
        mix_for_queries(group, block, Sink{op.output}, group.at(op.inputs[2]), block.weights);
      }
    }
  }

  // Zeroes the gradients of the keys that no query sees, which nothing else would write.
  static void clear_unseen_keys(Group& group, const Instruction& op, const Sink& sink) {
    if (!wanted(sink) || sink.accumulate) return;
    Index seen = op.positions ? visible_keys(op, op.positions - 1) : 0;
    for (Index key = seen; key < op.keys; key++) zero(group.at(sink.view)[key], op.features);
  }

  // The last block sees the most keys. So it goes first, and the others add to its gradients of keys and values.
  static void backward(Group& group, const Instruction& op) {
    Positions<Vec> q = group.at(op.inputs[0]), k = group.at(op.inputs[1]), v = group.at(op.inputs[2]);
    Positions<Vec> dy = group.at(op.output_gradient);
    clear_unseen_keys(group, op, op.input_gradients[1]);
    clear_unseen_keys(group, op, op.input_gradients[2]);
    Index blocks = (op.positions + QUERIES_AT_ONCE - 1) / QUERIES_AT_ONCE;
    for (Index head = 0; head < op.heads; head++) {
      Sink dk = op.input_gradients[1], dv = op.input_gradients[2];
      for (Index number = blocks - 1; number >= 0; number--) {
        Block block = block_at(group, op, head, number * QUERIES_AT_ONCE);
        if (!group.saved(op)) compute_weights(group, op, block);
        mix_for_keys(group, block, dv, dy, block.weights);

        // The gradients of the attention weights, which the softmax's backward pass turns into those of the scores.
        Positions<Vec> score_gradients{group.scratch() + QUERIES_AT_ONCE * op.keys, block.keys};
        dot_products(block, score_gradients, dy, v);
        for (Index query = 0; query < block.queries; query++) {
          Vec *gradient = score_gradients[query], *weight = block.weights[query];
          Vec mean = sum_of(block.keys, [=](Index key) { return gradient[key] * weight[key]; });
          float scale = block.scale;
          for (Index key = 0; key < block.keys; key++) gradient[key] = (gradient[key] - mean) * weight[key] * scale;
        }
        mix_for_queries(group, block, op.input_gradients[0], k, score_gradients);
        mix_for_keys(group, block, dk, q, score_gradients);
        dk.accumulate = dv.accumulate = true;
      }
    }
  }
};
