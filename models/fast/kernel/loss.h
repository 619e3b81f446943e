// The end of a graph: its logits, and the loss on them.
#pragma once
#include "group.h"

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
