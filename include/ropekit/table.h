/* Cosine and sine tables: a model's frequencies, the table of given frequencies, and the axis maps
 * of multi-axis positions. All of it runs on the CPU. docs/tables.md gives the formulas. */
#ifndef ROPEKIT_TABLE_H_
#define ROPEKIT_TABLE_H_

#include <ropekit/ropekit.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  RK_TABLE_MAX_ROWS = 1 << 24, /* float32 holds no later position exactly */
  RK_TABLE_MAX_PAIRS = 1 << 14
};

typedef enum rk_scaling {
  RK_SCALING_DEFAULT = 0,
  RK_SCALING_LINEAR = 1,
  RK_SCALING_DYNAMIC = 2,
  RK_SCALING_YARN = 3,
  RK_SCALING_LLAMA3 = 4,
  RK_SCALING_LONGROPE = 5,
  RK_SCALING_PROPORTIONAL = 6
} rk_scaling;

/* The names and meanings are those of config.json. 0 stands for a value that is absent. */
typedef struct rk_rope_parameters {
  int32_t scaling; /* rk_scaling */
  int64_t head_dim;
  double partial_rotary_factor;
  double rope_theta;
  double factor;
  int64_t max_position_embeddings;
  int64_t original_max_position_embeddings;
  /* dynamic, longrope: the length of the sequence, which chooses the frequencies. It is not the
   * capacity of a table or a cache. Absent means a sequence within the original context. */
  int64_t seq_len;

  double alpha;            /* dynamic: a fixed stretch of the base, for every length */
  double attention_factor; /* yarn, longrope */

  double beta_fast; /* yarn */
  double beta_slow;
  double mscale;
  double mscale_all_dim;
  int32_t no_truncate;

  double low_freq_factor; /* llama3 */
  double high_freq_factor;

  const double* short_factor; /* longrope: one for each pair */
  int64_t short_factor_count;
  const double* long_factor;
  int64_t long_factor_count;
  double short_mscale;
  double long_mscale;
} rk_rope_parameters;

typedef struct rk_frequency_info {
  int64_t pairs;           /* R / 2 */
  double attention_factor; /* what cos and sin are multiplied by */
  int64_t max_seq_len;     /* a longer sequence has other frequencies; 0 if none does */
} rk_frequency_info;

/* Fills `info`, and unless `frequencies` is NULL writes info->pairs of them. */
RK_API rk_status rk_frequencies(const rk_rope_parameters* parameters, float* frequencies,
                                int64_t capacity, rk_frequency_info* info);

/* Row p of `cos` receives cos(float32(p * frequencies)) * attention_factor, and `sin` likewise.
 * Both are [rows, pairs] in host memory, in float32, float16 or bfloat16. Each row is contiguous,
 * so they may be the two halves of one [rows, 2 * pairs] array. */
RK_API rk_status rk_fill_table(const float* frequencies, int64_t pairs, double attention_factor,
                               const DLTensor* cos, const DLTensor* sin, const rk_context* context);

/* Writes rk_positions.axis_map for `axes` axes, of which axis i has sections[i] columns: in runs,
 * or taking turns if `interleaved`. `size` is the sum of the sections. */
RK_API rk_status rk_axis_map(const int64_t* sections, int32_t axes, int32_t interleaved,
                             uint8_t* axis_map, int64_t size);

#ifdef __cplusplus
}
#endif

#endif /* ROPEKIT_TABLE_H_ */
