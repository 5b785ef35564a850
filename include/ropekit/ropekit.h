/* ropekit's C API: RMS norm, rotary position embedding and the KV-cache append.
 *
 * Every call takes DLTensors with any strides, returns a status, and leaves a message in
 * rk_last_error() when it fails. All tensors of a call are on one device, but a start or a scale
 * may be a number: a tensor of no axes in host memory, which is read before the call returns. A
 * zeroed struct holds the defaults. Calls are thread-safe. docs/arithmetic.md defines the results
 * bit for bit. */
#ifndef ROPEKIT_ROPEKIT_H_
#define ROPEKIT_ROPEKIT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define RK_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum rk_status {
  RK_OK = 0,
  RK_INVALID_VALUE = 1, /* a shape, stride, device or option */
  RK_INVALID_TYPE = 2,  /* a dtype */
  RK_OUT_OF_RANGE = 3,  /* a position outside the table, or a slot outside the cache */
  RK_UNSUPPORTED = 4,   /* well formed, but not possible in this build or at this moment */
  RK_DEVICE_ERROR = 5,  /* the CUDA runtime failed */
  RK_OUT_OF_MEMORY = 6,
  RK_INTERNAL_ERROR = 7
} rk_status;

/* The message of this thread's last failed call. Valid until the thread's next failed call. */
RK_API const char* rk_last_error(void);

RK_API const char* rk_version(void);
RK_API int rk_built_with_cuda(void);

/* ---- Where a call runs ---- */

/* Calls task(closure, i) once for each i in [0, count), on any threads, and returns when all have
 * finished. */
typedef void (*rk_parallel_for)(void* pool, int64_t count, void (*task)(void* closure, int64_t i),
                                void* closure);

/* Receives the bad positions and slots that CUDA kernels find. */
typedef struct rk_error_sink rk_error_sink;

typedef struct rk_context {
  void* stream;                 /* a cudaStream_t of the tensors' device; NULL is the default */
  rk_parallel_for parallel_for; /* NULL uses ropekit's own pool */
  void* pool;                   /* handed to parallel_for */
  int32_t threads;              /* how many threads to plan for; 0 is one per available core */
  rk_error_sink* errors;        /* NULL uses the sink that the whole process shares */
} rk_context;

RK_API rk_status rk_error_sink_create(rk_error_sink** sink);
/* No kernel or captured graph that was given the sink may run afterwards. */
RK_API void rk_error_sink_destroy(rk_error_sink* sink);

/* Waits for every GPU that `sink` (NULL: the shared one) was used on, then returns and clears its
 * pending error. The next CUDA call with that sink also returns it, without waiting or running. */
RK_API rk_status rk_check(rk_error_sink* sink);

/* The CPU instruction sets that this build and this machine both have, best first. NULL past the
 * last. They all give the same bits. */
RK_API const char* rk_cpu_target_name(int32_t index);
/* Makes the whole process use one of them. NULL returns to the best. */
RK_API rk_status rk_set_cpu_target(const char* name);

/* ---- Norm ---- */

enum {
  RK_NORM_DIVIDE = 1,              /* x / rms in place of x * (1 / rms) */
  RK_NORM_ROUND_BEFORE_WEIGHT = 2, /* round to the tensor's dtype before the weight, too */
  RK_NORM_UNIT_OFFSET = 4,         /* multiply by 1 + weight */
  RK_NORM_ACROSS_HEADS = 8,        /* one rms for all heads of a token */
  RK_NORM_AFTER_ROTATION = 16
};

typedef struct rk_norm {
  const DLTensor* weight; /* [width], [heads, width] or [heads * width]; NULL for none */
  float eps;
  uint32_t flags;
} rk_norm;

typedef struct rk_rms_norm_args {
  const DLTensor* x;   /* [..., width] */
  const DLTensor* out; /* like x; may be x */
  rk_norm norm;
  /* Optional, like x or in float32: x + residual, rounded to this dtype, is what is normalised. */
  const DLTensor* residual;
  const DLTensor* sum; /* like residual: receives that sum; may be residual */
} rk_rms_norm_args;

RK_API rk_status rk_rms_norm(const rk_rms_norm_args* args, const rk_context* context);

/* What the norms of Qwen3.5, Qwen3-Next and Mamba-2 add. Zeroed, it adds nothing. */
typedef struct rk_gating {
  const DLTensor* gate; /* optional, like x; only read. The result is norm(x) * silu(gate) */
  int64_t group_size;   /* unless 0, each run of this many channels has an rms of its own */
  int32_t gate_first;   /* nonzero: the result is norm(x * silu(gate)) */
} rk_gating;

typedef struct rk_gated_rms_norm_args {
  rk_rms_norm_args rms_norm; /* the weight is [width] with groups too; no residual with a gate */
  rk_gating gating;
} rk_gated_rms_norm_args;

RK_API rk_status rk_gated_rms_norm(const rk_gated_rms_norm_args* args, const rk_context* context);

/* ---- Rotation ---- */

typedef enum rk_pairing {
  RK_PAIRING_HALF = 0,                /* channels j and j + R/2 */
  RK_PAIRING_INTERLEAVED = 1,         /* channels 2j and 2j + 1 */
  RK_PAIRING_INTERLEAVED_TO_HALF = 2, /* reads neighbours, writes halves */
  RK_PAIRING_HALF_TO_INTERLEAVED = 3,
  RK_PAIRING_NONE = 4 /* only normalises and copies; no table, and positions serve only as slots */
} rk_pairing;

typedef enum rk_rounding {
  RK_ROUNDING_FP32 = 0,    /* compute in fp32, round once */
  RK_ROUNDING_STEPWISE = 1 /* round every step to the tensor's dtype, as eager PyTorch does */
} rk_rounding;

typedef enum rk_bad_position {
  RK_BAD_POSITION_ERROR = 0,
  RK_BAD_POSITION_KEEP = 1 /* leave the token unrotated */
} rk_bad_position;

/* Index tensors are int32 or int64. With none of them, the table has one row per token. */
typedef struct rk_positions {
  /* [tokens] or [batch or 1, tokens]. With axis_map, one more leading axis of at most 4. */
  const DLTensor* ids;
  /* [sequences], or one value for all: token s of a sequence is at starts[sequence] + s. */
  const DLTensor* starts;
  /* [sequences + 1], rising from 0: the token axis packs sequences. They start at 0 or `starts`. */
  const DLTensor* cu_seqlens;
  /* Host memory, one entry per table column: which axis of ids gives that frequency's position. */
  const uint8_t* axis_map;
  int64_t axis_map_size;
} rk_positions;

typedef struct rk_rotation {
  const DLTensor*
      cos; /* [rows, R/2]; without positions [tokens, R/2] or [batch or 1, tokens, R/2] */
  const DLTensor* sin; /* like cos */
  rk_positions positions;
  int64_t offset;       /* first rotated channel; a negative one counts from each head's end */
  int32_t pairing;      /* rk_pairing */
  int32_t rounding;     /* rk_rounding */
  int32_t bad_position; /* rk_bad_position */
  int32_t inverse;      /* nonzero negates the sine */
} rk_rotation;

/* ---- The fused pass ---- */

typedef enum rk_cache_layout {
  RK_CACHE_PAGED = 0,      /* [blocks, block_size, heads, width], or flat: [slots, heads, width] */
  RK_CACHE_HEAD_MAJOR = 1, /* [blocks, heads, block_size, width] */
  RK_CACHE_DENSE = 2 /* [batch or more, heads, capacity, width]; a slot counts within its row */
} rk_cache_layout;

typedef struct rk_cache {
  /* Of the tensors' dtype, float8_e4m3fn or float8_e5m2; beside float32 also float16 or bfloat16.
   */
  const DLTensor* k;
  const DLTensor* v; /* NULL if there is no v */
  /* Shaped like position ids; -1 marks padding. A dense cache may leave it out, unless cu_seqlens
   * packs several sequences: slot = position. In host memory, a slot that repeats is an error. */
  const DLTensor* slots;
  const DLTensor* k_scale; /* for fp8, which stores value / scale: fp32, one value or [heads] */
  const DLTensor* v_scale;
  int32_t layout; /* rk_cache_layout */
} rk_cache;

typedef struct rk_operand {
  const DLTensor* in;  /* [tokens, heads, width] or [batch, tokens, heads, width] */
  const DLTensor* out; /* like in; may be in. NULL for what goes to the cache */
  const rk_norm* norm; /* optional */
} rk_operand;

typedef struct rk_rope_args {
  rk_operand q;
  rk_operand k; /* optional without a cache */
  rk_operand v; /* optional; needs k; never rotated */
  rk_rotation rotation;
  const rk_cache* cache; /* optional: receives k and v */
} rk_rope_args;

RK_API rk_status rk_rope(const rk_rope_args* args, const rk_context* context);

/* What serving engines add to an append. Zeroed, it adds nothing. */
typedef struct rk_serving {
  const DLTensor* q_scale;     /* as k_scale, for an output of q in either float8 type */
  const int64_t* padding_slot; /* optional, in host memory: marks padding, as -1 does */
  int32_t padded; /* nonzero: `slots` may end early, and the later tokens are padding */
} rk_serving;

typedef struct rk_rope_append_args {
  rk_rope_args rope; /* with a cache */
  rk_serving serving;
} rk_rope_append_args;

RK_API rk_status rk_rope_append(const rk_rope_append_args* args, const rk_context* context);

/* ---- Gradients ---- */

typedef struct rk_gradient {
  const DLTensor* upstream; /* of the output; only read */
  const DLTensor* input;    /* receives the input's gradient */
  const DLTensor* weight;   /* optional: receives the norm weight's gradient; shaped like it */
} rk_gradient;

/* Scratch memory on the tensors' device, aligned to 16 bytes. If `data` is NULL and some is
 * needed, the call only sets `bytes` and computes nothing; otherwise it runs, and sets `bytes` to
 * 0. Its contents need no preparation. */
typedef struct rk_workspace {
  void* data;
  size_t bytes;
} rk_workspace;

typedef struct rk_rope_backward_args {
  rk_rope_args forward; /* no `out`, v or cache; `in` is needed only where there is a norm */
  rk_gradient q;
  rk_gradient k; /* optional */
} rk_rope_backward_args;

RK_API rk_status rk_rope_backward(const rk_rope_backward_args* args, rk_workspace* workspace,
                                  const rk_context* context);

typedef struct rk_rms_norm_backward_args {
  const DLTensor* x; /* what was normalised: with a residual, the sum */
  rk_norm norm;
  rk_gradient gradient;
  const DLTensor* upstream_sum; /* optional: the sum's own gradient, added to the input's */
} rk_rms_norm_backward_args;

RK_API rk_status rk_rms_norm_backward(const rk_rms_norm_backward_args* args,
                                      rk_workspace* workspace, const rk_context* context);

typedef struct rk_gated_rms_norm_backward_args {
  rk_rms_norm_backward_args rms_norm;
  rk_gating gating;
  const DLTensor* gate_gradient; /* with a gate: receives its gradient; like x */
} rk_gated_rms_norm_backward_args;

RK_API rk_status rk_gated_rms_norm_backward(const rk_gated_rms_norm_backward_args* args,
                                            rk_workspace* workspace, const rk_context* context);

#ifdef __cplusplus
}
#endif

/* This header's version; rk_version() is the loaded library's. The structs' layouts hold within a
 * minor version, which the library's SONAME names. */
#define RK_VERSION_MAJOR 0
#define RK_VERSION_MINOR 1
#define RK_VERSION_PATCH 0
#define RK_VERSION_NUMBER (RK_VERSION_MAJOR * 10000 + RK_VERSION_MINOR * 100 + RK_VERSION_PATCH)

#endif /* ROPEKIT_ROPEKIT_H_ */
