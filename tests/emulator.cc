// Runs native kernels with no XLA, so that qemu can run another architecture's. emulator.py writes the calls.
#include <cstdio>
#include <string>
#include <vector>

#include "../layers/kernels/csrc/pool.h"

using namespace scanfold;

static Int number() {
  Int value = -1;
  return std::fread(&value, sizeof value, 1, stdin) ? value : -1;
}

static std::vector<char> bytes(Int count) {
  std::vector<char> data(count);
  data.resize(std::fread(data.data(), 1, count, stdin));
  return data;
}

int main() {
  set_threads(2);
  FlushDenormals flush;
  for (Int size; (size = number()) >= 0; std::fflush(stdout)) {
    std::vector<char> name = bytes(size), settings = bytes(number()), buffers[2 * Call::kMaxArrays];
    Call call;
    call.settings = reinterpret_cast<double*>(settings.data());
    for (Int place; (place = number()) >= 0;) {
      Array& array = place < Call::kMaxArrays ? call.in[place] : call.out[place - Call::kMaxArrays];
      array.type = Type(number()), array.item_bytes = number(), array.rank = number();
      for (int axis = 0; axis < array.rank; ++axis) array.shape[axis] = number();
      array.data = (buffers[place] = bytes(array.size() * array.item_bytes)).data();
    }
    Int updated = number(), results = 0;
    while (call.out[results]) ++results;
    if (updated >= 0) call.out[results++] = call.in[updated];
    find_kernel({name.data(), name.size()})->run(call);
    for (Int i = 0; i < results; ++i) std::fwrite(call.out[i].data, call.out[i].item_bytes, call.out[i].size(), stdout);
  }
}
