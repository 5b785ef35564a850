/* The named operators: ONNX's and ONNX Runtime's rotary and norm operators, rotary_stride, Range,
 * IsInf and IsNaN. One function runs any of them, and one answers questions before running.
 * docs/operators.md gives their contracts. */
#ifndef ROPEKIT_OPS_H_
#define ROPEKIT_OPS_H_

#include <ropekit/ropekit.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  RK_OP_MAX_INPUTS = 6,
  RK_OP_MAX_OUTPUTS = 4,
  RK_OP_MAX_ATTRIBUTES = 8,
  RK_OP_MAX_RANK = 32,
  RK_OP_MAX_REASON = 320,
  RK_UNKNOWN = -1 /* a rank or a size that a query does not know */
};

typedef enum rk_attribute_type {
  RK_ATTRIBUTE_INT = 0, /* also accepted where a float is expected */
  RK_ATTRIBUTE_FLOAT = 1,
  RK_ATTRIBUTE_INTS = 2
} rk_attribute_type;

/* A value in another field than `type` names is an error, where the named one is 0. */
typedef struct rk_attribute {
  const char* name;
  int32_t type;  /* rk_attribute_type: which of the fields below holds the value */
  int32_t count; /* of ints */
  int64_t i;
  double f;
  const int64_t* ints;
} rk_attribute;

/* ---- What there is ---- */

/* Inputs, outputs and attributes have ONNX's order and meaning. In a mask, bit i is entry i. */
typedef struct rk_op_schema {
  const char* name;        /* as in Python's ropekit.ops */
  const char* onnx_domain; /* "" or "com.microsoft"; NULL where ONNX has no such operator */
  const char* onnx_name;
  const char* inputs[RK_OP_MAX_INPUTS];          /* NULL past the last */
  const char* outputs[RK_OP_MAX_OUTPUTS];        /* likewise */
  rk_attribute attributes[RK_OP_MAX_ATTRIBUTES]; /* with their defaults; NULL name past the last */
  uint32_t optional_inputs;
  uint32_t host_inputs;    /* may be in host memory when the operator runs on a GPU */
  uint32_t written_inputs; /* if one is given, it receives the result, and nothing is allocated */
  uint32_t required_attributes;
} rk_op_schema;

/* NULL past the last. Schemas live as long as the library. */
RK_API const rk_op_schema* rk_op_at(int32_t index);
/* By `name`, or by ONNX's: "IsInf", "com.microsoft.RotaryEmbedding". NULL if there is none. */
RK_API const rk_op_schema* rk_op_find(const char* name);

/* ---- Running ---- */

typedef struct rk_op_args {
  const char* name;              /* any that rk_op_find takes */
  const DLTensor* const* inputs; /* NULL for one that is left out; trailing ones may be dropped */
  int32_t input_count;
  const rk_attribute* attributes; /* in any order; a name that the schema lacks is an error */
  int32_t attribute_count;
  uint32_t outputs; /* mask of those wanted; the first always is */
} rk_op_args;

/* Returns output `index`, or NULL if it cannot be allocated. The tensor must stay valid until
 * rk_op_run returns. It is called on the calling thread, once for each wanted output, in order,
 * after the shapes and attributes have been validated. The first output may be the first input's
 * own memory, where their shapes and dtypes agree. Outputs are on the inputs' device, except that
 * Range fills an output on any device from inputs in host memory. */
typedef const DLTensor* (*rk_op_allocate)(void* user, int32_t index, DLDataType dtype, int32_t rank,
                                          const int64_t* shape);

RK_API rk_status rk_op_run(const rk_op_args* args, rk_op_allocate allocate, void* user,
                           const rk_context* context);

/* ---- Asking before running ---- */

typedef struct rk_op_output {
  DLDataType dtype;              /* zeroed if the output is not wanted */
  int32_t rank;                  /* or RK_UNKNOWN */
  int64_t shape[RK_OP_MAX_RANK]; /* each may be RK_UNKNOWN */
  /* For symbolic shapes: size i is factor[i] times the first input's sizes along the axes in the
   * mask axes[i]. The factor is RK_UNKNOWN if the size depends on values. */
  int64_t factor[RK_OP_MAX_RANK];
  uint32_t axes[RK_OP_MAX_RANK];
} rk_op_output;

typedef struct rk_op_answer {
  int32_t supported;                       /* nothing that is known would make rk_op_run refuse */
  int32_t capturable;                      /* supported, and right when replayed in a CUDA graph */
  rk_status status;                        /* what rk_op_run would return */
  char reason[RK_OP_MAX_REASON];           /* why not supported, or "" */
  char capture_reason[RK_OP_MAX_REASON];   /* why not capturable, or "" */
  rk_op_output outputs[RK_OP_MAX_OUTPUTS]; /* if supported */
} rk_op_answer;

/* Applies rk_op_run's own checks to what is known, for running on `device` (kDLCPU or kDLCUDA). Of
 * each input it reads dtype, ndim and shape, where ndim or any size may be RK_UNKNOWN. `data` is
 * NULL, except that one of the schema's host_inputs may point to a constant value in host memory.
 * A "no" is an answer, not a failure: the call fails only if `args` or `answer` is NULL. */
RK_API rk_status rk_op_query(const rk_op_args* args, DLDeviceType device, rk_op_answer* answer);

#ifdef __cplusplus
}
#endif

#endif /* ROPEKIT_OPS_H_ */
