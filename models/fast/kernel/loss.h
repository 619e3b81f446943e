// The end of a graph: its logits, and the loss on them.
#pragma once
#include "group.h"

// A target's weight in the loss, before all are scaled to sum to 1. An answer past the last has none.
INLINE float target_weight(const Call& call, Index example, Index answer, Index readout) {
  Index place = example * call.answers + answer;
  if (answer >= call.answers || call.targets[place * call.readouts + readout] == IGNORED) return 0;
  return call.weights ? call.weights[place] : 1;
}

// The forward pass copies the logits to the caller. The backward pass computes the cross-entropy and its gradient, or
// loads the logits' gradients if the caller gives them.
struct Readout {
  static Index offset(const Group& group, const Instruction& op, Index readout, int lane, Index p) {
    const Call& call = group.call;
    return ((readout * call.examples + group.example(lane)) * call.answers + op.first_answer + p) * op.features;
  }

  static void forward(Group& group, const Instruction& op) {
    const Call& call = group.call;
    float* logits = call.logits ? call.logits : op.readout == call.readouts - 1 ? call.last_logits : nullptr;
    Index readout = call.logits ? op.readout : 0;
    for (Index p = 0; logits && p < op.positions; p++) {
      scatter_lanes(group, group.at(op.inputs[0])[p], op.features, logits,
               [&](int lane) { return offset(group, op, readout, lane, p); });
    }
  }

  static void backward(Group& group, const Instruction& op) {
    group.call.logit_gradients ? take_gradients(group, op) : cross_entropy(group, op);
  }

  static void take_gradients(Group& group, const Instruction& op) {
    if (!wanted(op.input_gradients[0])) return;
    for (Index p = 0; p < op.positions; p++) {
      gather_lanes(group, group.call.logit_gradients, [&](int lane) { return offset(group, op, op.readout, lane, p); },
              op.features, group.at(op.input_gradients[0].view)[p]);
    }
  }

  static void cross_entropy(Group& group, const Instruction& op) {
    Call& call = group.call;
    const Sink& sink = op.input_gradients[0];
    Index classes = op.features / call.ahead;
    for (Index p = 0; p < op.positions; p++) {
      for (Index ahead = 0; ahead < call.ahead; ahead++) {
        const Vec* logits = group.at(op.inputs[0])[p] + ahead * classes;
        Vec* gradients = wanted(sink) ? group.at(sink.view)[p] + ahead * classes : group.scratch();
        Normalizer normalizer = softmax(logits, gradients, classes, 1);
        Vec weights{};
        for (int lane = 0; lane < group.real_lanes(); lane++) {
          Index example = group.example(lane), answer = p + ahead;
          float weight = target_weight(call, example, answer, op.readout);
          if (weight == 0) continue;
          Index place = (example * call.answers + answer) * call.readouts + op.readout;
          Index target = group.checked(call.targets[place], classes);
          float negative_log_prob = normalizer.largest[lane] - logits[target][lane] + std::log(normalizer.sum[lane]);
          weights[lane] = weight * group.loss_scale;
          call.loss += weights[lane] * negative_log_prob;
          gradients[target][lane] -= 1;
        }
        for (Index i = 0; i < classes; i++) gradients[i] *= weights;
      }
    }
  }
};
