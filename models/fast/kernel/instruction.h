// What Python hands to the kernel. instruction.py has the same structures, field for field.
#pragma once
#include "vector.h"

constexpr Index ABSENT = -1;
constexpr int64_t IGNORED = -100;  // a target without a loss, or a field without a token

// build.py defines EACH_OPERATION, from the classes of operations.py.
#define AS_CODE(name) name,
enum class Code : Index { EACH_OPERATION(AS_CODE) };

// Some positions of a value that lies in the workspace as [position][feature], in vectors.
struct View {
  Index offset, stride;
};

// Where an input's gradient goes, if it has one.
struct Sink {
  View view;
  Index accumulate;
  Index clear_offset, clear_size;  // zeroed first, if this is the first part to arrive and it leaves gaps
};

struct Instruction {
  Code code;
  Index first_position, position_step, positions;
  Index features, input_features;
  View output, inputs[3];
  Index saved;  // the offset of what the forward pass keeps for the backward one
  View output_gradient;
  Sink input_gradients[3];
  const float *weight, *bias;
  Index weight_gradient, bias_gradient;  // offsets in the gradients, in floats
  Index variant;                         // which source an Embed reads, or which function an Activate is
  Index table_rows, first_row, row_step;
  Index first_feature, feature_step;
  const int64_t* lookup;                 // an AddRows' rows of the table, if they are not in a row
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
  Index workspace_stride;  // from one group of examples to the next; 0 where they take turns in one place
  float* logits;           // [readouts, examples, answers, outputs], or null in training
  const float* logit_gradients;  // like the logits; if given, they take the place of the loss on the targets
  const int64_t* targets;  // [examples, answers, readouts]
  const float* weights;    // [examples, answers], or null
  const int64_t* needed_answers;  // [examples]: in scoring, how many of its first answers each needs, or null for all
  Index readouts, ahead;
  Index shortest;       // no input may be cut to fewer positions
  Index bfloat16;       // whether linear layers multiply in that type
  Index skips_forward;  // whether the workspace still holds the forward pass of every group
  const bool* fresh;  // [examples]: in training by segments, whether each starts anew
  float* carried;     // [examples, positions, features]: the state that goes from one segment to the next
  float* last_logits;  // [examples, answers, outputs], or null
  float* gradients;
  Index gradient_count;
  double loss;
  Index out_of_range;  // set if a token or a target was
};

// One of many training steps. Its batch is some rows of a call's.
struct Step {
  const Call* whole;
  Index first, examples;
  double lr;
};
