// The functions that Python calls.
#include <algorithm>
#include <vector>

#include "activation.h"
#include "attention.h"
#include "linear.h"
#include "loss.h"
#include "operations.h"
#include "optimizer.h"

namespace {

#define AS_CASE(name) \
  case Code::name: return visit(name{});

template <class Visit>
INLINE void with_operation(Code code, Visit visit) {
  switch (code) { EACH_OPERATION(AS_CASE) }
}

constexpr Index FULL_LENGTH = INT64_MAX;

// The instruction without the positions that are padding in the whole group. A changed copy is stored in `truncated`.
INLINE const Instruction& without_padding(const Group& group, const Instruction& op, Instruction& truncated) {
  if (group.length == FULL_LENGTH) return op;
  truncated = op;
  Index reach = std::max<Index>(0, group.length - op.first_position);
  truncated.positions = least(op.positions, (reach + op.position_step - 1) / op.position_step);
  truncated.keys = std::clamp<Index>(group.length - op.first_key, 0, op.keys);
  return truncated;
}

void forward(Group& group) {
  Instruction truncated;
  for (Index i = 0; i < group.call.instruction_count; i++) {
    const Instruction& op = without_padding(group, group.call.instructions[i], truncated);
    with_operation(op.code, [&](auto operation) { operation.forward(group, op); });
  }
}

void backward(Group& group) {
  Instruction truncated;
  for (Index i = group.call.instruction_count - 1; i >= 0; i--) {
    const Instruction& op = without_padding(group, group.call.instructions[i], truncated);
    if (op.code != Code::Readout && op.output_gradient.offset == ABSENT) continue;  // nothing at or before it trains
    for (const Sink& sink : op.input_gradients) zero(group.workspace + sink.clear_offset, sink.clear_size);
    with_operation(op.code, [&](auto operation) { operation.backward(group, op); });
  }
}

// The sum of the weights of the batch's targets. A target counts once for each position that predicts it.
double total_weight(const Call& call) {
  double total = 0;
  for (Index example = 0; example < call.examples; example++) {
    for (Index answer = 0; answer < call.answers; answer++) {
      Index predictors = least(call.ahead, answer + 1);
      for (Index readout = 0; readout < call.readouts; readout++) {
        total += predictors * target_weight(call, example, answer, readout);
      }
    }
  }
  return total;
}

// How many leading answers of an example are needed: up to its last target in training, or as the call says.
Index needed_answers(const Call& call, Index example) {
  if (call.needed_answers) return std::clamp<Index>(call.needed_answers[example], 1, call.answers);
  if (!call.targets) return call.answers;
  for (Index answer = call.answers - 1; answer > 0; answer--) {
    for (Index readout = 0; readout < call.readouts; readout++) {
      if (target_weight(call, example, answer, readout) != 0) return answer + 1;
    }
  }
  return 1;
}

// How many leading positions of an example the needed answers depend on.
Index needed_length(const Call& call, Index example) {
  Index answers = needed_answers(call, example);
  if (answers == call.answers || call.shortest >= call.length) return FULL_LENGTH;
  const Instruction& readout = call.instructions[call.instruction_count - 1];
  return std::max(call.shortest, readout.first_position + (answers - 1) * readout.position_step + 1);
}

// A call on only the examples of one step.
Call rows_of(const Step& step) {
  Call call = *step.whole;
  call.examples = call.last_example = step.examples;
  call.tokens += step.first * call.length * call.fields;
  call.targets += step.first * call.answers * call.readouts;
  if (call.positions) call.positions += step.first * call.length;
  if (call.hashes) call.hashes += step.first * call.length;
  if (call.values) call.values += step.first * call.length * call.channels;
  if (call.weights) call.weights += step.first * call.answers;
  return call;
}

}  // namespace

// Inlined copies of a function could round differently, so every caller uses the same copy.
#define NOT_INLINED __attribute__((noinline))

extern "C" {

Index lanes() { return LANES; }

bool has_bfloat16() { return HAS_BFLOAT16; }

// Runs the forward pass on the call's share of the batch. If the call has `gradients`, it also runs the backward pass,
// which sets them and the loss.
NOT_INLINED void run(Call* call) {
  call->loss = 0;
  call->out_of_range = 0;
  float loss_scale = 0;
  if (call->gradients) memset(call->gradients, 0, sizeof(float) * call->gradient_count);
  if (call->targets) {
    loss_scale = 1 / total_weight(*call);
    call->loss *= loss_scale;  // NaN for a batch without targets, as in the reference
  }
  // Examples of similar lengths share a group, which computes only as many positions as its longest example needs.
  std::vector<Index> examples, lengths(call->last_example);
  for (Index example = call->first_example; example < call->last_example; example++) {
    examples.push_back(example);
    lengths[example] = needed_length(*call, example);
  }
  std::stable_sort(examples.begin(), examples.end(), [&](Index a, Index b) { return lengths[a] > lengths[b]; });
  for (Index done = 0, count = examples.size(); done < count; done += LANES) {
    Vec* workspace = call->workspace + (call->first_example + done) / LANES * call->workspace_stride;
    Group group{*call, &examples[done], least(LANES, count - done), lengths[examples[done]], workspace, loss_scale};
    if (!call->skips_forward) forward(group);
    if (call->gradients) backward(group);
  }
}

// Takes one optimizer step: clips the gradients, applies each parameter's rule, and updates the moving average.
NOT_INLINED void optimize(const Update* update) {
  float clipping = clipping_factor(*update);
  for (Index i = 0; i < update->slot_count; i++) {
    const Slot& slot = update->slots[i];
    switch (slot.rule) {
      case Rule::ADAMW: adamw(*update, slot, clipping); break;
      case Rule::MUON: muon(*update, slot, clipping); break;
    }
  }
  if (update->averaged_steps) average(*update);
}

// Runs `count` training steps. Returns false, and stops, at the first step with a token or a target out of range.
bool train(const Step* steps, Index count, Vec* workspace, Vec* scratch, Update* update, float* loss_sum) {
  for (Index i = 0; i < count; i++) {
    Call call = rows_of(steps[i]);
    call.workspace = workspace;
    call.scratch = scratch;
    run(&call);
    if (call.out_of_range) return false;
    update->lr = steps[i].lr;
    optimize(update);
    *loss_sum += float(call.loss);
  }
  return true;
}
}
