// What Python hands to the kernel. instruction.py has the same structures, field for field.
#pragma once
#include "vector.h"

constexpr Index ABSENT = -1;
constexpr int64_t IGNORED = -100;  // a target without a loss, or a field without a token

// build.py defines EACH_OPERATION, from the classes of operations.py.
#define AS_CODE(name) name,
enum class Code : Index { EACH_OPERATION(AS_CODE) };

// Some positions of a value that is stored in the workspace as [position][feature]. Both numbers count vectors.
struct View {
  Index offset, stride;
};

// Where an input's gradient is written. The view's offset is ABSENT if the input needs no gradient.
struct Sink {
  View view;
  Index accumulate;
  // A range to zero first, if the first gradient to arrive does not overwrite all of it.
  Index clear_offset, clear_size;
};

struct Instruction {
  Code code;
  Index first_position, position_step, positions;
  Index features, input_features;
  View output, inputs[3];
  Index saved;  // the offset of what the forward pass saves for the backward pass, or ABSENT
  View output_gradient;
  Sink input_gradients[3];
  const float *weight, *bias;
  Index weight_gradient, bias_gradient;  // offsets in Call::gradients, in floats
  Index variant;                         // which source an Embed reads, or which function an Activate is
  Index table_rows, first_row, row_step;
  Index first_feature, feature_step;
  const int64_t* lookup;                 // for AddRows, the table's row for each position, or null if consecutive
  Index heads, keys, causal, alibi, first_key;
  Index readout, first_answer;
  double eps, factor, shift, low, high;
};

// One call's batch, and the share of it that one thread works on.
struct Call {
  const Instruction* instructions;
  Index instruction_count;
  Index examples, first_example, last_example;
  Index length, fields, channels, answers;
  const int64_t *tokens, *positions, *hashes;
  const float* values;  // [examples, length, channels], or null
  Vec *workspace, *scratch;
  Index workspace_stride;  // from one group's workspace to the next; 0 if all groups reuse one
  float* logits;           // [readouts, examples, answers, outputs], or null in training
  const float* logit_gradients;  // shaped as the logits; if given, they replace the loss on the targets
  const int64_t* targets;  // [examples, answers, readouts]
  const float* weights;    // [examples, answers], or null
  const int64_t* needed_answers;  // [examples]: how many leading answers each needs in scoring, or null for all
  Index readouts, ahead;
  Index shortest;       // no input may be truncated to fewer positions
  Index bfloat16;       // whether linear layers multiply in bfloat16
  Index skips_forward;  // whether the workspace still holds the forward pass of every group
  const bool* fresh;  // [examples]: in training by segments, whether each starts its first segment
  float* carried;     // [examples, positions, features]: the state that goes from one segment to the next
  float* last_logits;  // [examples, answers, outputs], or null
  float* gradients;
  Index gradient_count;
  double loss;
  Index out_of_range;  // set if a token, a position id or a target was out of range
};

// One of the training steps that `train` runs. Its batch is a range of the examples of the call `whole`.
struct Step {
  const Call* whole;
  Index first, examples;
  double lr;
};
