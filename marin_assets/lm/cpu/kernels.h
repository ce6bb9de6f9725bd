// What the kernels share: the machine's vectors, the product of small blocks, and XLA's threads.
#pragma once
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "call.h"

#define INLINE __attribute__((always_inline)) inline

// A tile of ROWS x VECTORS sums, and its operands, fill the vector registers.
#if defined(WITH_LANES)  // So that any machine can test the tiles of any other.
constexpr long LANES = WITH_LANES, VECTORS = 4;
#define INSTRUCTIONS "emulated vectors"
#elif defined(__AVX512F__)
constexpr long LANES = 16, VECTORS = 4;
#define INSTRUCTIONS "AVX-512"
#elif defined(__AVX2__)
constexpr long LANES = 8, VECTORS = 2;
#define INSTRUCTIONS "AVX2"
#elif defined(__AVX__)
constexpr long LANES = 8, VECTORS = 2;
#define INSTRUCTIONS "AVX"
#elif defined(__aarch64__)
constexpr long LANES = 4, VECTORS = 4;
#define INSTRUCTIONS "NEON"
#else
constexpr long LANES = 4, VECTORS = 2;
#define INSTRUCTIONS "128-bit vectors"
#endif
constexpr long ROWS = 6, COLUMNS = LANES * VECTORS, LINE_BYTES = 64;

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int Integers __attribute__((vector_size(4 * LANES)));

// Only a copy may be unaligned for every compiler: Clang forgets a type's alignment behind a reference.
inline Vector at(const float* place) {
  Vector values;
  std::memcpy(&values, place, sizeof values);
  return values;
}

inline Vector put(float* place, Vector values) {
  std::memcpy(place, &values, sizeof values);
  return values;
}

inline void add_to(float* place, Vector values) { put(place, at(place) + values); }

inline long parts(long count, long size) { return (count + size - 1) / size; }
inline long round_up(long count, long size) { return parts(count, size) * size; }

// Element (i, j) is at data[i * down + j * across].
template <typename Number>
struct ViewOf {
  const Number* data;
  long down, across;
  ViewOf from(long i, long j) const { return {data + i * down + j * across, down, across}; }
};
using View = ViewOf<float>;

// Cache lines to ask for between the terms of a sum, where the wait for memory costs nothing.
struct Prefetch {
  const void* data = nullptr;
  long step_bytes = 0, lines = 0;
};

// Each sum takes its terms in order, so no result depends on the tiling, the threads or the other rows.
template <typename Number, int rows, int vectors>
INLINE void multiply_tile(long depth, View a, const Number* b, long b_down, float* c, long c_down, bool adds,
                          Prefetch later) {
  Vector sums[rows][vectors];
#pragma GCC unroll 24
  for (int n = 0; n < rows * vectors; n++)
    sums[n / vectors][n % vectors] = adds ? at(c + n / vectors * c_down + n % vectors * LANES) : Vector{};
  auto ahead = static_cast<const char*>(later.data);
  for (long k = 0; k < depth; k++, a.data += a.across, b += b_down, ahead += later.step_bytes) {
#pragma GCC unroll 1
    for (long line = 0; line < later.lines; line++) __builtin_prefetch(ahead + LINE_BYTES * line, 0, 2);
#pragma GCC unroll 24
    for (int n = 0; n < rows * vectors; n++)
      sums[n / vectors][n % vectors] += a.data[n / vectors * a.down] * at(b + n % vectors * LANES);
  }
#pragma GCC unroll 24
  for (int n = 0; n < rows * vectors; n++)
    put(c + n / vectors * c_down + n % vectors * LANES, sums[n / vectors][n % vectors]);
}

template <typename Number, int... numbers>
constexpr auto list_tiles(std::integer_sequence<int, numbers...>) {
  return std::array{&multiply_tile<Number, numbers / VECTORS + 1, numbers % VECTORS + 1>...};
}

// The largest tile that fits into so many rows and columns.
template <typename Number>
auto tile_for(long rows, long columns) {
  static constexpr auto tiles = list_tiles<Number>(std::make_integer_sequence<int, ROWS * VECTORS>());
  return tiles[(std::min(ROWS, rows) - 1) * VECTORS + std::min(COLUMNS, columns) / LANES - 1];
}

// c = a b, or with `adds` c += a b. `columns` is a multiple of LANES. With `streams`, b's next rows are fetched
// meanwhile, and otherwise the next rows of an `a` that is used only once.
template <typename Number>
void multiply_block(long rows, long columns, long depth, View a, const Number* b, long b_down, float* c,
                    long c_down, bool adds, bool streams = false) {
  constexpr long SIZE = sizeof(Number), LINES = (COLUMNS * SIZE + LINE_BYTES - 1) / LINE_BYTES;
  for (long j = 0; j < columns; j += COLUMNS)
    for (long i = 0; i < rows; i += ROWS) {
      Prefetch later;
      if (streams) {
        long first = i / ROWS * LINES / parts(rows, ROWS), end = (i / ROWS + 1) * LINES / parts(rows, ROWS);
        later = {b + depth * b_down + j + LINE_BYTES / SIZE * first, b_down * SIZE, end - first};
      } else if (columns < COLUMNS && a.down == depth) {
        later = {a.from(i + 2 * ROWS, 0).data, ROWS * sizeof(float), 1};
      }
      tile_for<Number>(rows - i, columns - j)(depth, a.from(i, 0), b + j, b_down, c + i * c_down + j, c_down, adds, later);
    }
}

// A matrix as strips of COLUMNS columns.
struct Strips {
  const float* data;
  long down, to_next;  // The distances to the next row and to the next strip.
};

// As `multiply_block`, while `count` floats at `next` are fetched at an even pace. The sums are so short that a call
// for each tile would show.
INLINE void multiply_and_fetch(long rows, long columns, long depth, View a, Strips b, float* c, long c_down, bool adds,
                               const float* next, long count) {
  Prefetch later{next, parts(count * sizeof(float), parts(rows, ROWS) * parts(columns, COLUMNS) * depth), 1};
  for (long j = 0; j < columns; j += COLUMNS, b.data += b.to_next)
    for (long i = 0; i < rows; i += ROWS) {
      float* sums = c + i * c_down + j;
      if (i + ROWS <= rows && j + COLUMNS <= columns)
        multiply_tile<float, ROWS, VECTORS>(depth, a.from(i, 0), b.data, b.down, sums, c_down, adds, later);
      else
        tile_for<float>(rows - i, columns - j)(depth, a.from(i, 0), b.data, b.down, sums, c_down, adds, later);
      later.data = static_cast<const char*>(later.data) + depth * later.step_bytes;
    }
}

// The first or the second halves of two vectors, with their lanes in turns.
template <int half, int... lanes>
Vector interleave(Vector first, Vector second, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, (half * LANES / 2 + lanes / 2 + lanes % 2 * LANES)...);
#else
  return __builtin_shuffle(first, second, Integers{int(half * LANES / 2 + lanes / 2 + lanes % 2 * LANES)...});
#endif
}

template <typename Number>
void transpose_square(const Number* from, long from_down, float* to, long to_down) {
  Vector rows[2][LANES];
  int now = 0;
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) rows[0][i] = at(from + i * from_down);
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2, now = !now) {
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      constexpr auto lanes = std::make_integer_sequence<int, LANES>();
      rows[!now][2 * i] = interleave<0>(rows[now][i], rows[now][i + LANES / 2], lanes);
      rows[!now][2 * i + 1] = interleave<1>(rows[now][i], rows[now][i + LANES / 2], lanes);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) put(to + i * to_down, rows[now][i]);
}

// With zeros after its own `count` values, up to `width`, which is a multiple of LANES.
template <typename Number>
void copy_row(const Number* from, long count, float* to, long width) {
  for (long j = 0; j < width; j += LANES) put(to + j, j + LANES <= count ? at(from + j) : Vector{});
  for (long j = count / LANES * LANES; j < count; j++) to[j] = from[j];
}

// The same for each row of a block, which may be stored transposed.
template <typename Number = float>
void copy_block(long rows, long columns, ViewOf<Number> from, float* to, long width) {
  if (from.across == 1) {
    for (long i = 0; i < rows; i++) {
      for (long j = 0; j < columns && i + 16 < rows; j += LINE_BYTES / sizeof(Number))
        __builtin_prefetch(from.from(i + 16, j).data, 0, 2);
      copy_row(from.from(i, 0).data, columns, to + i * width, width);
    }
    return;
  }
  for (long j = 0; j < width; j += LANES)
    for (long i = 0; i < rows; i += LANES) {
      for (long next = j + LANES; next < std::min(j + 2 * LANES, columns); next++)
        __builtin_prefetch(from.from(i, next).data, 0, 2);
      if (i + LANES <= rows && j + LANES <= columns) {
        transpose_square(from.from(i, j).data, from.across, to + i * width + j, width);
        continue;
      }
      for (long row = i; row < std::min(i + LANES, rows); row++)
        for (long column = j; column < j + LANES; column++)
          to[row * width + column] = column < columns ? float(*from.from(row, column).data) : 0;
    }
}

inline float* aligned(float* place) { return place + (-reinterpret_cast<uintptr_t>(place) % LINE_BYTES) / sizeof(float); }

// Memory that a thread keeps from one call to the next. Each `take` is aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(long floats) {
    thread_local std::vector<float> memory;
    if (long(memory.size()) < floats + 256) memory.resize(floats + 256);
    next_ = aligned(memory.data());
  }
  float* take(long floats) { return std::exchange(next_, next_ + round_up(floats, 16)); }

 private:
  float* next_;
};

// Each thread begins with a range of the tasks, so that it finds in its cache what it left there the last time, and then
// helps with the others' ranges. The caller works too, and waits only for tasks that have begun, so a busy pool cannot
// block it.
inline void in_parallel(const Threads& pool, long count, const std::function<void(long)>& task) {
  struct alignas(LINE_BYTES) Counter {
    std::atomic<long> value{0};
  };
  long threads = std::max(std::min(count, pool.count), 1L);
  std::shared_ptr<Counter[]> begun(new Counter[threads + 1]);
  auto work = [begun, threads, count, task = &task](long own) {
    for (long turn = 0; turn < threads; turn++) {
      long range = (own + turn) % threads, first = range * count / threads, end = (range + 1) * count / threads;
      for (long number; (number = first + begun[range].value++) < end; begun[threads].value++) (*task)(number);
    }
  };
  for (long helper = 1; helper < threads; helper++) pool.schedule([work, helper] { work(helper); });
  work(0);
  for (auto& done = begun[threads].value; done < count;) std::this_thread::yield();
}
