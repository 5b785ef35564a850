// One decode step through the C++ wrapper: normalises and rotates the q and k of a packed QKV
// projection, and appends k and v to a paged cache.
#include <iostream>
#include <ropekit/ropekit.hpp>
#include <vector>

int main() {
  using ropekit::Tensor;

  std::vector<float> qkv{1, 2, 3, 3, 7, 8};  // one token: q, k and v, each one head of width 2
  const Tensor q(qkv.data(), {1, 1, 2});
  const Tensor k(qkv.data() + 2, {1, 1, 2});
  const Tensor v(qkv.data() + 4, {1, 1, 2});

  const std::vector<float> cosines{1, 0};  // position 1 is a quarter turn
  const std::vector<float> sines{0, 1};
  const Tensor cos(cosines.data(), {2, 1});
  const Tensor sin(sines.data(), {2, 1});
  int64_t position = 1;
  const Tensor positions(&position, {1});

  std::vector<float> keys(16);  // two blocks of four slots
  std::vector<float> values(16);
  const Tensor k_cache(keys.data(), {2, 4, 1, 2});
  const Tensor v_cache(values.data(), {2, 4, 1, 2});
  const int64_t slot = 5;
  const Tensor slots(&slot, {1});

  // A zeroed struct holds the defaults.
  rk_norm norm{};
  norm.eps = 1e-6F;
  rk_cache cache{};
  cache.k = k_cache;
  cache.v = v_cache;
  cache.slots = slots;
  rk_rope_append_args append{};
  rk_rope_args& args = append.rope;
  args.q.in = args.q.out = q;
  args.k.in = k;
  args.v.in = v;
  args.q.norm = args.k.norm = &norm;
  args.rotation.cos = cos;
  args.rotation.sin = sin;
  args.rotation.positions.ids = positions;
  args.cache = &cache;
  try {
    ropekit::rope_append(append);
    std::cout << "slot 5 holds k = " << keys[10] << ' ' << keys[11] << " and v = " << values[10]
              << ' ' << values[11] << '\n';
    position = 99;
    ropekit::rope_append(append);
  } catch (const ropekit::Error& error) {
    std::cout << "refused: " << error.what() << '\n';
  }
}
