// Runs every kernel on each instruction set that the CPU has, and writes the results to stdout.
// It needs neither XLA nor Python, so it can be cross-compiled. test_arm.py is its other half.
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "kernels.h"

using namespace jaxinfer;
using Floats = std::vector<float>;

template <class T> std::vector<T> read_array() {
  int64_t bytes = 0;
  std::vector<T> array(fread(&bytes, 8, 1, stdin) * bytes / sizeof(T));
  array.resize(fread(array.data(), sizeof(T), array.size(), stdin));
  return array;
}

template <class Run> void each_set(const std::string& label, size_t count, Run run) {
  for (size_t i = 0; const Kernels* kernels = supported_kernels(i); ++i) {
    Floats out(count);
    run(*kernels, out.data());
    printf("%s %s %zu\n", kernels->name, label.c_str(), count);
    fwrite(out.data(), sizeof(float), count, stdout);
  }
}

int main() {
  constexpr int kRows = 70, kColumns = 512, kThreads = 2;
  const Floats noise = read_array<float>();
  const float* x = noise.data();

  for (std::vector<char> name; !(name = read_array<char>()).empty();) {
    const std::string label(name.begin(), name.end());
    const auto panels = read_array<uint8_t>();
    int format = 0;
    while (label != portable_kernels.formats[format]) ++format;
    const Matrix weight{panels.data(), format, kRows};
    for (int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 19}) {
      for (bool rounds : {false, true}) {
        std::vector<ActivationChunk> rounded(tokens * kColumns / 32);
        each_set(label + (rounds ? "/fast/" : "/exact/") + std::to_string(tokens), tokens * kRows, [&](auto& kernels, float* out) {
          kernels.project({x, tokens, kColumns, rounds ? rounded.data() : nullptr, {{weight, out}}, 1}, kThreads);
        });
      }
    }
    const int32_t id = kRows - 1;
    each_set(label + "/embed/1", kColumns, [&](auto& kernels, float* out) { kernels.embed(weight, kColumns, &id, 1, out, 1); });
  }

  for (int format = 0; format <= int(KVFormat::kNVFP4); ++format) {
    constexpr int kTokens = 270, kDim = 64, kPageBytes = 2 * kPageTokens * kDim * 4;
    each_set("attend/" + std::to_string(format), (kTokens + 1) * 2 * kDim, [&](auto& kernels, float* out) {
      std::vector<uint8_t> arena(5 * kPageBytes, 0xFF);
      const int32_t table[] = {3, 0, 4, 1, 2};
      for (int32_t length : {kTokens, kTokens + 1}) {  // a prefill, and a step of decoding
        const int32_t first = length > kTokens ? kTokens : 0, starts[] = {0, length - first};
        kernels.attend({x, x + 999, x + 5555, out + first * 2 * kDim, arena.data(), KVFormat(format), kPageBytes,
                        kPageBytes, starts, &length, table, 1, 5, 2, 1, kDim, 0, 0.2f, 0}, kThreads);
      }
    });
    each_set("attend sparsely/" + std::to_string(format), 3 * 4 * kDim, [&](auto& kernels, float* out) {
      std::vector<uint8_t> arena(kPageBytes, 0xFF);
      const int32_t starts[] = {0, 3}, table = 0, positions[] = {0, -1, 1, 0, 0, 2};
      kernels.attend({x, x + 999, x + 5555, out, arena.data(), KVFormat(format), kPageBytes, kPageBytes, starts,
                      starts + 1, &table, 1, 1, 2, 1, kDim, 0, 0.2f, 0, true, false, true, true, positions, 2}, kThreads);
    });
  }
  each_set("rms_norm", 3 * 77, [&](auto& k, float* out) { k.rms_norm(x, x + 500, 0.01f, 3, 77, out, 1); });
  each_set("swiglu", 3 * 77, [&](auto& k, float* out) { k.gate(Activation::kSilu, x, x + 500, 3, 77, out, 1); });
  each_set("rotate", 3 * 44, [&](auto& k, float* out) { k.rotate(x, x + 500, x + 600, 3, 2, 22, out, 1); });
  for (const std::string name : {"convolve", "delta_rule", "delta_rule by channel"}) {
    each_set(name, 31 * 74, [&](auto& kernels, float* out) {
      Floats arena(3 * 500), decay(62 * 20, -0.1f), beta(62, 0.6f);
      const int32_t table[] = {2, 0, 1};
      for (int32_t length : {30, 31}) {
        const int32_t first = length > 30 ? 30 : 0, starts[] = {0, length - first};
        const int32_t is_trial = 0;
        const Recurrence batch{starts, &length, table, &is_trial, 1, 3, (uint8_t*)arena.data(), 2000, 500};
        if (name == "convolve") kernels.convolve(batch, {x, x + 5000, nullptr, out + first * 74, 74, 4, true}, kThreads);
        else kernels.delta_rule(batch, {x, decay.data(), beta.data(), out + first * 74, 1, 2, 20, 37, name != "delta_rule"}, kThreads);
      }
    });
  }
  each_set("mix_experts", 3 * 64, [&](auto& kernels, float* out) {
    int32_t ids[6], indices[4 * 6 + 4];
    Floats shares(6), wide(6 * 3 * 64), weights(3 * 64 * 64);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = x[i] / 16;
    const Matrix stack{(const uint8_t*)weights.data(), 0, 64, nullptr, nullptr, 64 * 64 * 4};
    kernels.route(x, 3, 3, 2, false, ids, shares.data(), 1);
    kernels.mix_experts({x, ids, shares.data(), out, 3, 2, 3, stack, stack, stack, wide.data(), nullptr, indices}, kThreads);
  });
  each_set("adapt", 3 * 21, [&](auto& kernels, float* out) {
    Floats bank(x, x + 1 + 2 * (13 + 21));
    bank[0] = 2;
    const int32_t slots[] = {0, -1, 0};
    kernels.adapt({x + 99, bank.data(), slots, out, 3, 13, 21, 2, 0}, 1);
  });
  each_set("draw", 3, [&](auto& kernels, float* out) {
    const Draw draws[] = {{0, 0, 1, 0, 0, 0, -1}, {1, 40, 1, 0, .3f, .7f, -1}, {.8f, 0, .9f, .01f, .6f, .2f, -1}};
    int32_t tokens[3];
    kernels.draw(x, 3001, draws, 3, tokens, kThreads);
    for (int i = 0; i < 3; ++i) out[i] = tokens[i];
  });
}
