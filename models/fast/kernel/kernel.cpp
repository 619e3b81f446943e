// The functions that Python calls.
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

void forward(Group& group) {
  for (Index i = 0; i < group.call.instruction_count; i++) {
    const Instruction& op = group.call.instructions[i];
    with_operation(op.code, [&](auto operation) { operation.forward(group, op); });
  }
}

void backward(Group& group) {
  for (Index i = group.call.instruction_count - 1; i >= 0; i--) {
    const Instruction& op = group.call.instructions[i];
    if (op.code != Code::Readout && op.output_gradient.offset == ABSENT) continue;  // nothing at or before it trains
    for (const Sink& sink : op.input_gradients) zero(group.workspace + sink.clear_offset, sink.clear_size);
    with_operation(op.code, [&](auto operation) { operation.backward(group, op); });
  }
}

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

// One copy of a function serves every caller, so that all round alike.
#define APART __attribute__((noinline))

extern "C" {

Index lanes() { return LANES; }

// With `gradients`, it also sets them and the loss, for the call's share of the batch.
APART void run(Call* call) {
  call->loss = 0;
  call->out_of_range = 0;
  float loss_scale = 0;
  if (call->gradients) memset(call->gradients, 0, sizeof(float) * call->gradient_count);
  if (call->targets) {
    loss_scale = 1 / total_weight(*call);
    call->loss *= loss_scale;  // NaN for a batch without targets, as in the reference
  }
  for (Index first = call->first_example; first < call->last_example; first += LANES) {
    Group group{*call, first, call->workspace + first / LANES * call->workspace_stride, loss_scale};
    forward(group);
    if (call->gradients) backward(group);
  }
}

APART void optimize(const Update* update) {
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

// Says whether every token and target was in range. It stops at the first step where one is not.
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
