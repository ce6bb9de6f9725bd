// Attention under any mask, a tile at a time. Tiles that no query sees are left out, and no scores are kept.
//
// Queries are [batch, length, heads, size] and the mask [batch, length, keys]. Keys and values are [slots, kv heads,
// size], and table[batch, keys] has the slot of each.
#pragma once
#include "kernels.h"

constexpr long QUERIES = 48, KEYS = 64;
constexpr float HIDDEN = -1e30f;

// For x <= 0, as 2^n times a Taylor series of the rest.
inline Vector exponential(Vector x) {
  Integers is_tiny = x < -87.f;
  x = Vector(Integers(x) & ~is_tiny);
  Integers n = __builtin_convertvector(x * 1.44269504f - 0.5f, Integers);
  Vector whole = __builtin_convertvector(n, Vector), rest = x - whole * 0.693145752f - whole * 1.42860677e-6f;
  Vector series = Vector{} + 1.f / 5040;
#pragma GCC unroll 7
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + term;
  return Vector(Integers(series * Vector((n + 127) << 23)) & ~is_tiny);
}

inline float sum_of_lanes(Vector values) {
  float total = 0;
  for (long lane = 0; lane < LANES; lane++) total += values[lane];
  return total;
}

// A tile's row has `count` keys, and then padding.
INLINE void hide(float* __restrict row, const bool* __restrict is_seen, long count) {
  auto* flags = reinterpret_cast<const unsigned char*>(is_seen);
  for (long j = 0; j < count; j++) row[j] = flags[j] ? row[j] : HIDDEN;
  std::fill(row + count, row + KEYS, HIDDEN);
}

// All of attention's operands are in the cache, so it has nothing to fetch.
inline void multiply(long rows, long columns, long depth, View a, const float* b, long b_down, float* c, long c_down,
                     bool adds) {
  multiply_and_fetch(rows, columns, depth, a, {b, b_down, COLUMNS}, c, c_down, adds, c, 0);
}

// One sequence's attention, for some query heads that share a key head. A row is one of those heads of one token.
struct Heads {
  long length, heads, size, value_size, padded_size, padded_value_size, keys, kv_heads;
  long sequence, first_head, count, rows, used = 0;
  const bool* mask;
  const int* table;

  Heads(Floats query, Floats value, Ids tables, Flags masks, long task, long count)
      : length(query.shape[1]), heads(query.shape[2]), size(query.shape[3]),
        value_size(value.shape[2]), padded_size(round_up(size, LANES)),
        padded_value_size(round_up(value_size, LANES)), keys(tables.shape[1]), kv_heads(value.shape[1]),
        sequence(task * count / heads), first_head(task * count % heads), count(count), rows(length * count),
        mask(masks.data + sequence * length * keys), table(tables.data + sequence * keys) {
    for (long start = 0; start < keys; start += KEYS)
      if (sees(0, rows, start)) used = start + KEYS;
  }

  long place(long row) const { return (sequence * length + row / count) * heads + first_head + row % count; }

  bool sees(long first, long many, long start) const {
    for (long token = first / count; token <= (first + many - 1) / count; token++)
      if (std::memchr(mask + token * keys + start, 1, std::min(KEYS, keys - start))) return true;
    return false;
  }

  // The keys or values in use, as [used, width].
  float* gather(Scratch& scratch, Floats from, long width) const {
    float* to = scratch.take(used * width);
    long own = from.shape[2], head = first_head / (heads / kv_heads);
    auto source = [&](long key) { return from.data + (table[std::min(key, keys - 1)] * kv_heads + head) * own; };
    for (long key = 0; key < used; key++) {
      for (long line = 0; line < own; line += 16) __builtin_prefetch(source(key + 16) + line, 0, 2);
      copy_row(source(key), own, to + key * width, width);
    }
    return to;
  }

  // Those transposed within each tile, as [used / KEYS, width, KEYS].
  float* transposed(Scratch& scratch, const float* from, long width) const {
    float* to = scratch.take(used * width);
    for (long start = 0; start < used; start += KEYS)
      copy_block(width, KEYS, {from + start * width, 1, width}, to + start * width, KEYS);
    return to;
  }

  void read(const float* from, long own, long first, long many, float* to, long width) const {
    for (long i = 0; i < many; i++) copy_row(from + place(first + i) * own, own, to + i * width, width);
  }

  void score(const float* queries, const float* keys_by_tile, long first, long many, long start, float* scores) const {
    multiply(many, KEYS, size, {queries, padded_size, 1}, keys_by_tile + start * padded_size, KEYS, scores, KEYS, false);
    for (long i = 0, real = std::min(KEYS, keys - start); i < many; i++) {
      const bool* is_seen = mask + (first + i) / count * keys + start;
      if (real == KEYS) hide(scores + i * KEYS, is_seen, KEYS);  // With a constant, this is done in vectors.
      else hide(scores + i * KEYS, is_seen, real);
    }
  }
};

// A query that sees no key gets zeros. log_total is each row's logsumexp.
void attention(const Call& call) {
  Floats query = call.inputs[0], key = call.inputs[1], value = call.inputs[2];
  Ids table = call.inputs[3];
  Flags mask = call.inputs[4];
  Output output = call.outputs[0], log_total = call.outputs[1];
  auto shape = query.shape;
  long count = shape[1] <= KEYS ? shape[2] / key.shape[1] : 1;
  in_parallel(call.threads, shape[0] * shape[2] / count, [&](long task) {
    Heads own(query, value, table, mask, task, count);
    long size = own.padded_size, value_size = own.padded_value_size;
    Scratch scratch(own.used * (2 * size + value_size + QUERIES) + QUERIES * (size + value_size));
    float *keys = own.transposed(scratch, own.gather(scratch, key, size), size);
    float *values = own.gather(scratch, value, value_size), *scores = scratch.take(QUERIES * own.used);
    float *queries = scratch.take(QUERIES * size), *mixed = scratch.take(QUERIES * value_size), totals[QUERIES];
    for (long first = 0; first < own.rows; first += QUERIES) {
      long many = std::min(QUERIES, own.rows - first);
      std::vector<long> starts;
      own.read(query.data, own.size, first, many, queries, size);
      for (long start = 0; start < own.used; start += KEYS)
        if (own.sees(first, many, start)) {
          own.score(queries, keys, first, many, start, scores + start * QUERIES);
          starts.push_back(start);
        }
      for (long i = 0; i < many; i++) {
        Vector highest = Vector{} + HIDDEN / 2, sums = {};
        for (long start : starts)
          for (long j = 0; j < KEYS; j += LANES) {
            Vector part = at(scores + start * QUERIES + i * KEYS + j);
            highest = part > highest ? part : highest;
          }
        float largest = highest[0];
        for (long lane = 1; lane < LANES; lane++) largest = std::max<float>(largest, highest[lane]);
        for (long start : starts)
          for (long j = 0; j < KEYS; j += LANES) {
            float* part = scores + start * QUERIES + i * KEYS + j;
            sums += put(part, exponential(at(part) - largest));
          }
        log_total.data[own.place(first + i)] = largest + std::log(totals[i] = 1e-30f + sum_of_lanes(sums));
      }
      std::fill_n(mixed, many * value_size, 0.f);
      for (long start : starts)
        multiply(many, value_size, KEYS, {scores + start * QUERIES, KEYS, 1}, values + start * value_size,
                 value_size, mixed, value_size, true);
      for (long i = 0; i < many; i++) {
        float* row = output.data + own.place(first + i) * own.value_size;
        for (long j = 0; j < own.value_size; j++) row[j] = mixed[i * value_size + j] / totals[i];
      }
    }
  });
}

// For a sequence that attends to itself. Keys' and values' gradients come for each query head, and the caller adds them.
void attention_gradients(const Call& call) {
  Floats query = call.inputs[0], key = call.inputs[1], value = call.inputs[2];
  Ids table = call.inputs[3];
  Flags mask = call.inputs[4];
  Floats output = call.inputs[5], log_total = call.inputs[6], upstream = call.inputs[7];
  Output of_query = call.outputs[0], of_key = call.outputs[1], of_value = call.outputs[2];
  in_parallel(call.threads, query.shape[0] * query.shape[2], [&](long task) {
    Heads own(query, value, table, mask, task, 1);
    long size = own.padded_size, value_size = own.padded_value_size, room = round_up(own.keys, KEYS);
    Scratch scratch(3 * room * (size + value_size) + QUERIES * (2 * size + value_size + 2 * KEYS) + value_size);
    auto zeros = [&](long floats) { return static_cast<float*>(std::memset(scratch.take(floats), 0, 4 * floats)); };
    float *keys = own.gather(scratch, key, size), *keys_by_tile = own.transposed(scratch, keys, size);
    float* values_by_tile = own.transposed(scratch, own.gather(scratch, value, value_size), value_size);
    float *key_sums = zeros(room * size), *value_sums = zeros(room * value_size), expected[QUERIES];
    float *queries = scratch.take(QUERIES * size), *query_sums = scratch.take(QUERIES * size);
    float* outputs = scratch.take(value_size);
    float *wanted = scratch.take(QUERIES * value_size), *weights = zeros(QUERIES * KEYS), *pull = zeros(QUERIES * KEYS);
    for (long first = 0; first < own.rows; first += QUERIES) {
      long many = std::min(QUERIES, own.rows - first);
      own.read(query.data, own.size, first, many, queries, size);
      own.read(upstream.data, own.value_size, first, many, wanted, value_size);
      std::fill_n(query_sums, many * size, 0.f);
      for (long i = 0; i < many; i++) {
        const float* row = output.data + own.place(first + i) * own.value_size;
        Vector products = {};
        copy_row(row, own.value_size, outputs, value_size);
        for (long j = 0; j < value_size; j += LANES) products += at(outputs + j) * at(wanted + i * value_size + j);
        expected[i] = sum_of_lanes(products);
      }
      for (long start = 0; start < own.used; start += KEYS) {
        if (!own.sees(first, many, start)) continue;
        own.score(queries, keys_by_tile, first, many, start, weights);
        multiply(many, KEYS, own.value_size, {wanted, value_size, 1}, values_by_tile + start * value_size, KEYS,
                 pull, KEYS, false);
        for (long i = 0; i < many; i++) {
          float shift = log_total.data[own.place(first + i)];
          for (long j = i * KEYS; j < (i + 1) * KEYS; j += LANES) {
            Vector weight = put(weights + j, exponential(at(weights + j) - shift));
            put(pull + j, weight * (at(pull + j) - expected[i]));
          }
        }
        multiply(many, size, KEYS, {pull, KEYS, 1}, keys + start * size, size, query_sums, size, true);
        multiply(KEYS, size, many, {pull, 1, KEYS}, queries, size, key_sums + start * size, size, true);
        multiply(KEYS, value_size, many, {weights, 1, KEYS}, wanted, value_size,
                 value_sums + start * value_size, value_size, true);
      }
      for (long i = 0; i < many; i++)
        std::copy_n(query_sums + i * size, own.size, of_query.data + own.place(first + i) * own.size);
    }
    for (long i = 0; i < own.length; i++) {
      std::copy_n(key_sums + i * size, own.size, of_key.data + own.place(i) * own.size);
      std::copy_n(value_sums + i * value_size, own.value_size, of_value.data + own.place(i) * own.value_size);
    }
  });
}
