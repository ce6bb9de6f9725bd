// What a kernel is given. XLA's own header takes seconds to compile, so only library.cc includes it.
#pragma once
#include <cstdint>
#include <functional>
#include <vector>

struct Buffer {
  void* data;
  const int64_t* shape;
  long size;
  bool is_bf16;
};

template <typename Number>
struct Array {
  Number* data;
  const int64_t* shape;
  long size;
  Array(const Buffer& buffer) : data(static_cast<Number*>(buffer.data)), shape(buffer.shape), size(buffer.size) {}
};
using Floats = Array<const float>;
using Ids = Array<const int>;
using Flags = Array<const bool>;
using Output = Array<float>;

struct Threads {
  long count;
  std::function<void(std::function<void()>)> schedule;
};

struct Call {
  std::vector<Buffer> inputs, outputs;
  Threads threads;
};

void matmul(const Call&);
void attention(const Call&);
void attention_gradients(const Call&);
void head(const Call&);
extern "C" const char* marin_instructions();
