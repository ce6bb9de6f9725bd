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

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

#define INLINE __attribute__((always_inline)) inline

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

// A tile of ROWS x VECTORS sums, and its operands, fill the vector registers.
#if defined(__AVX512F__)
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

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

inline Vector& at(float* place) { return *reinterpret_cast<Vector*>(place); }
inline Vector at(const float* place) { return *reinterpret_cast<const Vector*>(place); }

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
#ifdef __AVX512F__  // For the portable form, GCC takes several more instructions.
  return Vector(Integers(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(place)))) << 16);
#elif defined(__AVX2__)
  return Vector(Integers(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(place)))) << 16);
#else
  typedef unsigned short Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  return Vector(__builtin_convertvector(*reinterpret_cast<const Halves*>(place), Integers) << 16);
#endif
}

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
    at(c + n / vectors * c_down + n % vectors * LANES) = sums[n / vectors][n % vectors];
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
  for (int i = 0; i < LANES; i++) at(to + i * to_down) = rows[now][i];
}

// With zeros after its own `count` values, up to `width`, which is a multiple of LANES.
template <typename Number>
void copy_row(const Number* from, long count, float* to, long width) {
  for (long j = 0; j < width; j += LANES) at(to + j) = j + LANES <= count ? at(from + j) : Vector{};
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

// The caller works too, and waits only for tasks that have begun, so a busy pool cannot block it.
inline void in_parallel(ffi::ThreadPool& pool, long count, const std::function<void(long)>& task) {
  struct Progress {
    std::atomic<long> begun{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, task = &task] {
    for (long number; (number = progress->begun++) < count; progress->done++) (*task)(number);
  };
  for (long helper = 1; helper < std::min<long>(count, pool.num_threads()); helper++) pool.Schedule(decltype(work)(work));
  work();
  while (progress->done < count) std::this_thread::yield();
}
