// Runs the arm64 kernels where there is no arm64 Python. It prints the names of those that the CPU can run, reads the
// lookup tables, and then answers each product on its input: type, rows, columns and tokens, the weights, the inputs.
// A product of no rows asks for the inputs as halves instead.
#include <cstdio>

#include "formats/floats.h"
#include "formats/tables.h"
#include "isas.h"

using namespace moebox;

Kernels moebox::portable_kernels() { return {}; }  // tested on the host, and slow to compile

template <class T>
std::vector<T> receive(size_t count) {
  std::vector<T> values(count);
  values.resize(fread(values.data(), sizeof(T), count, stdin));
  return values;
}

int main() {
  for (const std::string& name : available_kernels()) printf("%s ", name.c_str());
  printf("\n");
  if (!fread(&tables, sizeof tables, 1, stdin)) return 0;
  const Kernels kernels = kernels_for("neon");
  for (std::vector<int> sizes; !(sizes = receive<int>(4)).empty();) {
    const int type = sizes[0], rows = sizes[1], columns = sizes[2], tokens = sizes[3];
    const FormatKernels& format = kernels.formats[type];
    const size_t row_bytes = columns / format.block_values * format.block_bytes, spans = (columns + kSpan - 1) / kSpan;
    const std::vector<u8> weights = receive<u8>(rows * row_bytes);
    const std::vector<float> x = receive<float>(tokens * columns);
    if (!rows) {
      std::vector<u8> halves(2 * x.size());
      kernels.store(x.data(), x.size(), F16::kType, halves.data());
      fwrite(halves.data(), 1, halves.size(), stdout);
      continue;
    }
    std::vector<Span> rounded(tokens * spans), scratch(product_scratch(columns) / sizeof(Span) + 1);
    std::vector<const void*> inputs;
    for (int t = 0; t < tokens; ++t) {
      kernels.quantize(&x[t * columns], 0, columns / kGroup, &rounded[t * spans]);
      inputs.push_back(format.block_values > 1 ? static_cast<const void*>(&rounded[t * spans]) : &x[t * columns]);
    }
    static float out[kProductTokens][kProductRows];
    format.multiply(
        {weights.data(), row_bytes, rows, columns, inputs.data(), tokens, {out[0]}, weights.data(), scratch.data()});
    for (int t = 0; t < tokens; ++t) fwrite(out[t], sizeof(float), rows, stdout);
  }
}
