// Matrix products, which read a layer's weights where they lie in the stack of all layers.
#pragma once
#include "kernels.h"

// The upper half of a float's bits. It is widened as it is read, so all arithmetic is in f32.
struct Bf16 {
  unsigned short bits;
  operator float() const {
    unsigned wide = unsigned(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

inline Vector at(const Bf16* place) {
  typedef unsigned short Halves __attribute__((vector_size(2 * LANES)));
  Integers wide;
#if defined(__AVX2__) && !defined(WITH_LANES)  // For the portable form, GCC takes several instructions.
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Halves*>(place)));
#else
  Halves halves;
  std::memcpy(&halves, place, sizeof halves);
  wide = __builtin_convertvector(halves, Integers);
#endif
  return Vector(wide << 16);
}

constexpr long FEW_ROWS = 48, BLOCK_ROWS = 384, BLOCK_DEPTH = 768, STREAMED_DEPTH = 64, SMALL_PRODUCT = 1 << 16;
constexpr long SMALL_WEIGHTS = 1 << 16, SHORT_ROWS = 24, SHORT_DEPTH = 32;

// With few rows, reading b from memory is the work. It is read once, in order, and is not copied.
template <typename B>
void stream(long rows, long columns, long depth, View a, ViewOf<B> b, float* c, long c_down, bool adds) {
  for (long k = 0; k < depth; k += STREAMED_DEPTH)
    multiply_block(rows, columns, std::min(STREAMED_DEPTH, depth - k), a.from(0, k), b.from(k, 0).data, b.down, c,
                   c_down, adds || k > 0, true);
}

// A block of c. Each strip of b is copied together. A transposed a is copied row by row, so that it is read in order.
template <typename B>
void block(long rows, long columns, long depth, View a, ViewOf<B> b, float* c, long c_down, bool adds) {
  Scratch scratch(BLOCK_DEPTH * COLUMNS + (BLOCK_ROWS + 32) * (COLUMNS + BLOCK_DEPTH));
  float *strip = scratch.take(BLOCK_DEPTH * COLUMNS), *edge = scratch.take(BLOCK_ROWS * COLUMNS);
  float* copy_of_a = scratch.take((BLOCK_ROWS + 32) * BLOCK_DEPTH);
  for (long k = 0; k < depth; k += BLOCK_DEPTH) {
    long deep = std::min(BLOCK_DEPTH, depth - k);
    View left = a.from(0, k);
    if (a.across != 1) {
      long width = round_up(deep, 16) | 16;
      copy_block(rows, deep, left, copy_of_a, width);
      left = {copy_of_a, width, 1};
    }
    for (long j = 0; j < columns; j += COLUMNS) {
      long wide = std::min(COLUMNS, columns - j), padded = round_up(wide, LANES);
      copy_block(deep, wide, b.from(k, j), strip, padded);
      if (wide == padded) {
        multiply_block(rows, wide, deep, left, strip, padded, c + j, c_down, adds || k > 0);
        continue;
      }
      if (adds || k > 0) copy_block(rows, wide, {c + j, c_down, 1}, edge, padded);
      multiply_block(rows, padded, deep, left, strip, padded, edge, padded, adds || k > 0);
      for (long i = 0; i < rows; i++) std::copy_n(edge + i * padded, wide, c + i * c_down + j);
    }
  }
}

// A narrow model's weights stay in the cache, as `strips`, while a and c go through it a few rows at a time.
inline void past_small_weights(long rows, long columns, long depth, const float* a, const float* strips, float* c,
                               bool adds) {
  for (long i = 0; i < rows; i += SHORT_ROWS, a += SHORT_ROWS * depth, c += SHORT_ROWS * columns)
    // The first half of the columns fetches the next rows of a, and the second half those of c.
    for (long j = 0, half = round_up(columns / 2, COLUMNS); j < columns; j += half)
      multiply_and_fetch(std::min(SHORT_ROWS, rows - i), std::min(half, columns - j), depth, {a, depth, 1},
                         {strips + j * depth, COLUMNS, depth * COLUMNS}, c + j, columns, adds,
                         j ? c + SHORT_ROWS * columns : a + SHORT_ROWS * depth, SHORT_ROWS * (j ? columns : depth));
}

// For those weights' gradient it is c that stays, while a transposed a and b go past, and neither is copied.
// The sums are kept apart: where two threads' parts of c meet, their cores would keep fetching each other's lines.
inline void into_small_gradient(long rows, long columns, long depth, View a, const float* b, float* c, bool adds) {
  float* sums = Scratch(rows * columns).take(rows * columns);
  if (adds) std::copy_n(c, rows * columns, sums);
  for (long k = 0; k < depth; k += SHORT_DEPTH, a = a.from(0, SHORT_DEPTH), b += SHORT_DEPTH * columns)
    for (long j = 0, half = round_up(columns / 2, COLUMNS); j < columns; j += half)
      multiply_and_fetch(rows, std::min(half, columns - j), std::min(SHORT_DEPTH, depth - k), {a.data, 1, a.across},
                         {b + j, columns, COLUMNS}, sums + j, columns, adds || k > 0,
                         j ? a.from(0, SHORT_DEPTH).data : b + SHORT_DEPTH * columns,
                         SHORT_DEPTH * (j ? a.across : columns));
  std::copy_n(sums, rows * columns, c);
}

// c = a b[layer]. `place` has that layer, how many of a's stored rows are in use (the others count as zeros), and
// whether a and b are stored transposed. With `adds`, c's buffer holds a start that is added to.
template <typename B>
void product(const Threads& pool, Floats a, const B* b, Ids place, bool adds, Output c) {
  bool a_transposed = place.data[2], b_transposed = place.data[3];
  long rows = c.shape[0], columns = c.shape[1], depth = a.shape[a_transposed ? 0 : 1];
  const B* weights = b + place.data[0] * depth * columns;
  View left = a_transposed ? View{a.data, 1, rows} : View{a.data, depth, 1};
  ViewOf<B> right{weights, b_transposed ? 1 : columns, b_transposed ? depth : 1};
  long& stored_rows = a_transposed ? depth : rows;
  stored_rows = std::min<long>(stored_rows, place.data[1]);
  if (!adds) std::fill(c.data + (depth ? rows * columns : 0), c.data + c.size, 0.f);
  if (!rows) return;
  bool streams = rows <= FEW_ROWS && !a_transposed && !b_transposed && columns % LANES == 0;
  long threads = rows * columns * depth < SMALL_PRODUCT ? 1 : pool.count;
  bool is_small = (a_transposed ? rows : depth) * columns <= SMALL_WEIGHTS && columns % LANES == 0 && depth > 0;
  auto by_rows = [&](long tasks, auto work) {
    long high = round_up(parts(rows, tasks), ROWS);
    in_parallel(pool, parts(rows, high), [&](long task) { work(task * high, std::min(high, rows - task * high)); });
  };
  if (is_small && !a_transposed && rows > FEW_ROWS)
    return by_rows(threads * parts(rows, threads * 2 * BLOCK_ROWS), [&](long i, long many) {
      long floats = depth * round_up(columns, COLUMNS);
      float* strips = Scratch(floats).take(floats);
      for (long j = 0; j < columns; j += COLUMNS)
        copy_block(depth, std::min(COLUMNS, columns - j), right.from(0, j), strips + j * depth, COLUMNS);
      past_small_weights(many, columns, depth, left.from(i, 0).data, strips, c.data + i * columns, adds);
    });
  if constexpr (std::is_same_v<B, float>)
    if (is_small && a_transposed && !b_transposed)
      return by_rows(threads, [&](long i, long many) {
        into_small_gradient(many, columns, depth, left.from(i, 0), weights, c.data + i * columns, adds);
      });
  long wanted = streams ? threads : 4 * threads, strips = parts(columns, COLUMNS);
  long most_rows = a_transposed ? 96 : strips == 1 ? std::clamp(rows / wanted, 48L, BLOCK_ROWS) : BLOCK_ROWS;
  long high = round_up(parts(rows, streams ? 1 : parts(rows, most_rows)), ROWS), down = parts(rows, high);
  long wide = parts(strips, parts(wanted, down)) * COLUMNS, across = parts(columns, wide);
  in_parallel(pool, down * across, [&](long task) {
    long i = task / across * high, j = task % across * wide;
    (streams ? stream<B> : block<B>)(std::min(high, rows - i), std::min(wide, columns - j), depth, left.from(i, 0),
                                     right.from(0, j), c.data + i * columns + j, columns, adds);
  });
}

void matmul(const Call& call) {
  auto with = [&](const auto* weights) {
    product(call.threads, call.inputs[0], weights, call.inputs[2], call.inputs.size() > 3, call.outputs[0]);
  };
  const Buffer& b = call.inputs[1];
  b.is_bf16 ? with(static_cast<Bf16*>(b.data)) : with(static_cast<float*>(b.data));
}
