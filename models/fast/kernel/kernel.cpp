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

constexpr Index UNCUT = INT64_MAX;

// The instruction without the positions that are padding in the whole group. `cut` is memory for it.
INLINE const Instruction& without_padding(const Group& group, const Instruction& op, Instruction& cut) {
  if (group.length == UNCUT) return op;
  cut = op;
  Index reach = std::max<Index>(0, group.length - op.first_position);
  cut.positions = least(op.positions, (reach + op.position_step - 1) / op.position_step);
  cut.keys = std::clamp<Index>(group.length - op.first_key, 0, op.keys);
  return cut;
}

void forward(Group& group) {
  Instruction cut;
  for (Index i = 0; i < group.call.instruction_count; i++) {
    const Instruction& op = without_padding(group, group.call.instructions[i], cut);
    with_operation(op.code, [&](auto operation) { operation.forward(group, op); });
  }
}

void backward(Group& group) {
  Instruction cut;
  for (Index i = group.call.instruction_count - 1; i >= 0; i--) {
    const Instruction& op = without_padding(group, group.call.instructions[i], cut);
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

// How many of an example's first answers are needed: up to its last target in training, or as the call says.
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

// How many of an example's first positions bear on the answers that are needed.
Index needed_length(const Call& call, Index example) {
  Index answers = needed_answers(call, example);
  if (answers == call.answers || call.shortest >= call.length) return UNCUT;
  const Instruction& readout = call.instructions[call.instruction_count - 1];
  return std::max(call.shortest, readout.first_position + (answers - 1) * readout.position_step + 1);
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
#define NOT_INLINED __attribute__((noinline))

extern "C" {

Index lanes() { return LANES; }

bool has_bfloat16() { return HAS_BFLOAT16; }

// With `gradients`, it also sets them and the loss, for the call's share of the batch.
NOT_INLINED void run(Call* call) {
  call->loss = 0;
  call->out_of_range = 0;
  float loss_scale = 0;
  if (call->gradients) memset(call->gradients, 0, sizeof(float) * call->gradient_count);
  if (call->targets) {
    loss_scale = 1 / total_weight(*call);
    call->loss *= loss_scale;  // NaN for a batch without targets, as in the reference
  }
  // Examples of like lengths share a group, which computes only as far as its longest one needs.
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
