// Gradient clipping, AdamW, Muon and the weights' moving average, as steps/optimizer.py and update_rules.py have them.
#pragma once
#include "product.h"

enum class Rule : Index { ADAMW, MUON };

// One parameter, with its gradient, its moving average and its optimizer state.
struct Slot {
  float *weight, *gradient, *average, *mean, *square, *steps;
  Rule rule;
  Index rows, columns;
  double decay;
};

// The parameters and the hyperparameters of an optimizer step.
struct Update {
  const Slot* slots;
  Index slot_count;
  Vec* scratch;
  double lr, clip;
  double beta1, beta2, eps;
  double momentum, newton_schulz[3], muon_scale;
  Index iterations;
  double ema;
  int64_t* averaged_steps;  // null if the weights have no average
};

inline double sum_of_squares(const float* x, Index count) {
  Vec sums{};
  Index i = 0;
  for (; i + LANES <= count; i += LANES) {
    Vec part;
    memcpy(&part, x + i, sizeof part);
    sums += part * part;
  }
  double total = 0;
  for (; i < count; i++) total += x[i] * x[i];
  for (int lane = 0; lane < LANES; lane++) total += sums[lane];
  return total;
}

inline float clipping_factor(const Update& update) {
  if (update.clip == 0) return 1;
  double squares = 0;
  for (Index i = 0; i < update.slot_count; i++) {
    const Slot& slot = update.slots[i];
    squares += sum_of_squares(slot.gradient, slot.rows * slot.columns);
  }
  double factor = update.clip / (std::sqrt(squares) + 1e-6);
  return factor > 1 ? 1 : factor;
}

inline void adamw(const Update& update, const Slot& slot, float clipping) {
  double steps = ++*slot.steps;
  float rate = update.lr / (1 - std::pow(update.beta1, steps));
  float correction = 1 / std::sqrt(1 - std::pow(update.beta2, steps));
  float decay_factor = 1 - update.lr * slot.decay, eps = update.eps;
  float mean_rate = 1 - update.beta1, square_rate = 1 - update.beta2;
  float *__restrict weight = slot.weight, *__restrict mean = slot.mean, *__restrict square = slot.square;
  const float* __restrict gradients = slot.gradient;
  for (Index i = 0, count = slot.rows * slot.columns; i < count; i++) {
    float gradient = gradients[i] * clipping;
    mean[i] += mean_rate * (gradient - mean[i]);
    square[i] += square_rate * (gradient * gradient - square[i]);
    weight[i] = decay_factor * weight[i] - rate * mean[i] / (__builtin_sqrtf(square[i]) * correction + eps);
  }
}

// The row stride of Muon's matrices, in vectors. For long rows it is odd, or a column would map to one cache set.
inline Index row_stride_for(Index columns) { return vectors_for(columns) | (columns > 4 * LANES); }

// c = a b, where the result is symmetric, with `size` rows and columns. It computes the strips that reach the upper
// triangle, and mirrors them.
inline void symmetric_product(Vec* c, Factor<float> a, const Vec* b, Index size, Index terms) {
  Index width = vectors_for(size), stride = row_stride_for(size);
  Index strip = width <= 3 ? width : width <= 8 ? 2 : 3;
  for (Index first = 0; first < width; first += strip) {
    Index end = least(first + strip, width);
    product<float>({c + first, stride, 1}, a, {b + first, 1, stride}, {least(size, end * LANES), end - first, terms});
    for (Index column = first; column < end; column++) {
      for (Index row = 0; row < first; row++) {
        Vec tile[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) tile[i] = c[(row * LANES + i) * stride + column];
        transpose(tile);
        for (int i = 0; i < least(LANES, size - column * LANES); i++) c[(column * LANES + i) * stride + row] = tile[i];
      }
    }
  }
}

// Pushes the singular values of x [tall][narrow] towards 1 by Newton-Schulz iteration. Returns the result's address.
inline Vec* orthogonalize(const Update& update, Vec* x, Index tall, Index narrow) {
  Index width = vectors_for(narrow), stride = row_stride_for(narrow), row = stride * LANES;
  Vec* next = x + tall * stride;
  Vec* gram = next + tall * stride;
  Vec* factor = gram + narrow * stride;
  float a = update.newton_schulz[0], b = update.newton_schulz[1], c = update.newton_schulz[2];
  for (Index iteration = 0; iteration < update.iterations; iteration++) {
    symmetric_product(gram, {floats(x), 1, row}, x, narrow, tall);
    symmetric_product(factor, {floats(gram), row, 1}, gram, narrow, narrow);
    for (Index r = 0; r < narrow; r++) {
      for (Index i = r * stride; i < r * stride + width; i++) factor[i] = b * gram[i] + c * factor[i];
    }
    for (Index i = 0; i < narrow; i++) floats(factor)[i * row + i] += a;
    product<float>({next, stride, 1}, {floats(x), row, 1}, {factor, 1, stride}, {tall, width, narrow});
    std::swap(x, next);
  }
  return x;
}

inline void muon(const Update& update, const Slot& slot, float clipping) {
  Index rows = slot.rows, columns = slot.columns;
  float momentum = update.momentum;
  float *__restrict direction = slot.gradient, *__restrict mean = slot.mean, *__restrict weight = slot.weight;
  for (Index i = 0; i < rows * columns; i++) {
    float gradient = direction[i] * clipping;
    mean[i] += (1 - momentum) * (gradient - mean[i]);
    direction[i] = gradient + momentum * (mean[i] - gradient);  // Nesterov
  }
  double norm = std::sqrt(sum_of_squares(direction, rows * columns));
  float shrink = 1 / (norm < 1e-7 ? 1e-7 : norm);

  // A wide matrix is orthogonalized as its transpose, whose Gram matrix is smaller.
  Index narrow = least(rows, columns), tall = rows + columns - narrow, width = row_stride_for(narrow);
  Index row_stride = columns == narrow ? width * LANES : 1, column_stride = columns == narrow ? 1 : width * LANES;
  zero(update.scratch, tall * width);
  float* __restrict x = floats(update.scratch);
  for (Index r = 0; r < rows; r++) {
    for (Index c = 0; c < columns; c++) x[r * row_stride + c * column_stride] = direction[r * columns + c] * shrink;
  }
  const float* result = floats(orthogonalize(update, update.scratch, tall, narrow));
  float decay_factor = 1 - update.lr * slot.decay, rate = update.lr * update.muon_scale * std::sqrt(double(tall));
  for (Index r = 0; r < rows; r++) {
    for (Index c = 0; c < columns; c++) {
      weight[r * columns + c] =
          decay_factor * weight[r * columns + c] - rate * result[r * row_stride + c * column_stride];
    }
  }
}

// Updates the bias-corrected exponential moving average of the weights.
inline void average(const Update& update) {
  float share = (1 - update.ema) / (1 - std::pow(update.ema, double(++*update.averaged_steps)));
  for (Index s = 0; s < update.slot_count; s++) {
    const Slot& slot = update.slots[s];
    float *__restrict average = slot.average, *__restrict weight = slot.weight;
    for (Index i = 0, count = slot.rows * slot.columns; i < count; i++) average[i] += share * (weight[i] - average[i]);
  }
}
