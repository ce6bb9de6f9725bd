// The output head fused with its softmax: each token's logsumexp, and the gradients of a weighted cross-entropy.
//
// Tokens come in chunks. A sweep over the vocabulary takes a tile of the head's rows at a time, and while the tile is in
// the cache it makes the logits, their exponentials and the hidden states' gradient. The head's gradient needs the
// chunk's totals, so the exponentials are kept, and the next sweep uses each just before it overwrites it.
//
// Threads share out slices of the vocabulary. Each slice has sums of its own, which are added in order, so no bit
// depends on the number of threads.
#pragma once
#include "kernels.h"

constexpr long TILE = 48;
constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

// Logits are in base two, less a shift. That is the target's logit, which is known before the sweep, unless another
// turns out to lie further above it than this. A total is then at least one, so what lies further below counts as nothing.
constexpr float HIGHEST_EXPONENT = 40, LOWEST_EXPONENT = -64;

// For x between those two. Adding ROUNDER leaves the nearest integer, with a float's bias, in the lowest bits. The
// polynomial has the least relative error for the rest, 1e-7, among those that give exactly one for zero.
inline Vector power_of_two(Vector x) {
  constexpr float ROUNDER = (3 << 22) + 127;
  Vector rounded = x + ROUNDER, rest = x - (rounded - ROUNDER), series = Vector{} + 0.00132647291f;
#pragma GCC unroll 5
  for (float term : {0.00967151264f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.f}) series = series * rest + term;
  typedef unsigned Bits __attribute__((vector_size(4 * LANES)));
  return series * Vector(Bits(rounded) << 23);
}

// Where (i, j) is in a matrix that is stored in strips of COLUMNS columns, each of which a product reads in order.
inline float* in_strips(float* data, long rows, long i, long j) {
  return data + (j / COLUMNS * rows + i) * COLUMNS + j % COLUMNS;
}

struct Head {
  const float *hidden, *rows, *weights;
  const int* targets;
  long vocab, width, chunk, slices;
  float z_loss, likelihood;
  float *target_logits, *log_totals;
  float *of_hidden, *of_head;  // Null where no gradient is wanted.
  float* exponentials;         // [vocab, chunk], with `of_head`.
  float* sums;                 // For each slice: the chunk's totals, its highest logits, and [chunk, width] of mixed rows.

  // The chunk of this sweep: its tokens, their number rounded up to LANES, and their transposed states and shifts.
  const long* tokens = nullptr;
  long count = 0, lanes = 0;
  std::vector<float> memory;
  float *states, *shifts;
  // The chunk before, whose part of the head's gradient is still to be added, with its states times weight / total.
  long pending = 0;
  float* scaled_states;
  bool has_gradient = false;
  float lowest_exponent = LOWEST_EXPONENT;  // With a constant, GCC takes two instructions for a maximum.

  float* sums_of(long slice) const { return sums + slice * chunk * (width + 2); }
  const float* target_row(long token) const { return rows + std::min<long>(targets[token], vocab - 1) * width; }

  void exponentiate(float* tile, long many, float* totals, float* highest) const {
    for (long t = 0, down = chunk; t < lanes; t += LANES) {
      Vector shift = at(shifts + t), total = {}, most = at(highest + t), least = Vector{} + lowest_exponent;
      for (float* place = tile + t; place < tile + many * down; place += down) {
        Vector logit = at(place), x = logit - shift;
        most = logit > most ? logit : most;
        total += put(place, power_of_two(least > x ? least : x));
      }
      add_to(totals + t, total), put(highest + t, most);
    }
  }

  void sweep_slice(long slice) const {
    long size = round_up(parts(vocab, slices), ROWS), end = std::min(vocab, (slice + 1) * size);
    float *totals = sums_of(slice), *highest = totals + chunk, *mixed = highest + chunk;
    float* own_tile = Scratch(TILE * chunk).take(TILE * chunk);
    std::fill_n(totals, chunk, 0.f);
    std::fill_n(highest, chunk, -INFINITY);
    if (of_hidden) std::fill_n(mixed, count * width, 0.f);
    for (long v = slice * size; v < end; v += TILE) {
      long many = std::min(TILE, end - v), next = v + many;
      float* tile = of_head ? exponentials + v * chunk : own_tile;
      if (pending)
        multiply_and_fetch(many, width, pending, {tile, chunk, 1}, {scaled_states, COLUMNS, chunk * COLUMNS},
                           of_head + v * width, width, has_gradient, rows + next * width, TILE * width);
      if (!count) continue;
      multiply_and_fetch(many, lanes, width, {rows + v * width, width, 1}, {states, COLUMNS, width * COLUMNS}, tile, chunk,
                         false, (of_head ? of_head : rows) + next * width, TILE * width);
      exponentiate(tile, many, totals, highest);
      if (of_hidden)
        multiply_and_fetch(count, width, many, {tile, 1, chunk}, {rows + v * width, width, COLUMNS}, mixed, width, true,
                           tile + many * chunk, of_head ? TILE * chunk : 0);
    }
  }

  void sweep(const Threads& pool) {
    in_parallel(pool, slices, [this](long slice) { sweep_slice(slice); });
    has_gradient |= std::exchange(pending, 0) > 0;
  }

  // The target's logit takes its terms in the order of the sweep's, so its exponential there is exactly one.
  void read_chunk() {
    lanes = round_up(count, LANES);
    for (long t = 0; t < lanes; t += LANES) {
      Vector logits = {}, row;
      const float *own[LANES], *target[LANES];
      for (long lane = 0; lane < LANES; lane++) {
        long token = tokens[std::min(t + lane, count - 1)];
        own[lane] = hidden + token * width, target[lane] = target_row(token);
      }
      for (long d = 0; d < width; d++) {
        float* state = in_strips(states, width, d, t);
        for (long lane = 0; lane < LANES; lane++) state[lane] = own[lane][d] * LOG2_E, row[lane] = target[lane][d];
        logits += row * at(state);
      }
      put(shifts + t, logits);
    }
    for (long t = 0; t < count; t++) target_logits[tokens[t]] = shifts[t] * LN_2;
  }

  // Whether a prediction was so hopeless that the sweep must be repeated, with its highest logit for a shift.
  bool raise_shifts() {
    bool has_raised = false;
    for (long t = 0; t < count; t++) {
      float highest = shifts[t];
      for (long slice = 0; slice < slices; slice++) highest = std::max(highest, sums_of(slice)[chunk + t]);
      if (highest - shifts[t] > HIGHEST_EXPONENT) shifts[t] = highest, has_raised = true;
    }
    return has_raised;
  }

  void finish_token(long t) const {
    long token = tokens[t];
    float total = 0;
    for (long slice = 0; slice < slices; slice++) total += sums_of(slice)[t];
    float log_total = log_totals[token] = shifts[t] * LN_2 + std::log(total);
    if (!of_hidden) return;
    float scale = weights[token] * (likelihood + 2 * z_loss * log_total) / total, pull = -likelihood * weights[token];
    for (long d = 0; d < width; d += LANES) {
      Vector mixed = {};
      for (long slice = 0; slice < slices; slice++) mixed += at(sums_of(slice) + 2 * chunk + t * width + d);
      put(of_hidden + token * width + d, scale * mixed + pull * at(target_row(token) + d));
      put(in_strips(scaled_states, chunk, t, d), scale * at(hidden + token * width + d));
    }
  }

  void add_targets_gradient(const std::vector<long>& scored) const {
    for (long token : scored) {
      float *row = of_head + (target_row(token) - rows), pull = -likelihood * weights[token];
      for (long d = 0; d < width; d += LANES) add_to(row + d, pull * at(hidden + token * width + d));
    }
  }

  void run(const Threads& pool, const std::vector<long>& scored) {
    long room = round_up(chunk, COLUMNS) * round_up(width, COLUMNS);
    memory.resize(2 * room + chunk + LINE_BYTES);
    states = aligned(memory.data()), scaled_states = states + room, shifts = scaled_states + room;
    for (long first = 0; first < long(scored.size()); first += chunk) {
      tokens = scored.data() + first, count = std::min<long>(chunk, scored.size() - first);
      read_chunk();
      sweep(pool);
      if (raise_shifts()) sweep(pool);
      in_parallel(pool, parts(count, TILE), [this](long part) {
        for (long t = part * TILE; t < std::min(count, (part + 1) * TILE); t++) finish_token(t);
      });
      pending = of_head ? count : 0;
    }
    if (!of_head) return;
    count = 0;
    if (pending) sweep(pool);
    else std::fill_n(of_head, vocab * width, 0.f);
    add_targets_gradient(scored);
  }
};

// The width and the chunk are multiples of LANES. A token with a negative target is left out, and gets zeros. An output
// without elements is one that is not wanted.
void head(const Call& call) {
  Floats hidden = call.inputs[0], rows = call.inputs[1], weights = call.inputs[3], terms = call.inputs[4];
  Ids targets = call.inputs[2];
  Output target_logits = call.outputs[0], log_totals = call.outputs[1], of_hidden = call.outputs[2];
  Output of_head = call.outputs[3], exponentials = call.outputs[4], sums = call.outputs[5];
  auto if_wanted = [](Output output) { return output.size ? output.data : nullptr; };
  std::vector<long> scored;
  for (long token = 0; token < targets.size; token++)
    if (targets.data[token] >= 0) scored.push_back(token);
  if (long(scored.size()) < targets.size)
    for (Output output : {target_logits, log_totals, of_hidden}) std::fill_n(output.data, output.size, 0.f);
  Head{hidden.data, rows.data, weights.data, targets.data, rows.shape[0], rows.shape[1], sums.shape[1], sums.shape[0],
       terms.data[0], terms.data[1], target_logits.data, log_totals.data, if_wanted(of_hidden), if_wanted(of_head),
       exponentials.data, sums.data}
      .run(call.threads, scored);
}
