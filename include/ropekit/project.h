/* A layer's matrix products on a few tokens, with the norm before them and the small steps after.
 * docs/projection.md defines the results. ropekit.h's conventions hold here too. */
#ifndef ROPEKIT_PROJECT_H_
#define ROPEKIT_PROJECT_H_

#include <ropekit/ropekit.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of all batch rows together. A call with more gives RK_UNSUPPORTED. */
enum { RK_MAX_PROJECTED_TOKENS = 16 };

typedef enum rk_activation {
  RK_ACTIVATION_SILU = 0,
  RK_ACTIVATION_GELU_TANH = 1,
  RK_ACTIVATION_GELU = 2
} rk_activation;

/* Both have x's dtype. */
typedef struct rk_linear {
  const DLTensor* weight; /* [outputs, hidden] */
  const DLTensor* bias;   /* optional: [outputs] */
} rk_linear;

/* out = residual + activation(gate(norm(x))) * linear(norm(x)), less the parts that are absent. */
typedef struct rk_project_args {
  const DLTensor* x;   /* [tokens, hidden] or [batch, tokens, hidden] */
  const DLTensor* out; /* x's leading axes, then outputs; may be residual, but never x */
  const rk_norm* norm; /* optional; its weight is [hidden] */
  rk_linear linear;
  rk_linear gate;           /* optional; shaped like linear */
  const DLTensor* residual; /* optional, like out */
  int32_t activation;       /* rk_activation */
  /* Nonzero only checks the arguments, at any token count: for a caller with a product of its own.
   */
  int32_t check_only;
} rk_project_args;

RK_API rk_status rk_project(const rk_project_args* args, const rk_context* context);

typedef struct rk_projected_operand {
  rk_linear linear;    /* its outputs are [heads, width] */
  const rk_norm* norm; /* optional */
} rk_projected_operand;

/* q, k and v are products of norm(x), and then go through rk_rope. */
typedef struct rk_project_append_args {
  const DLTensor* x;   /* [tokens, hidden] or [batch, tokens, hidden] */
  const DLTensor* out; /* receives q: x's leading axes, then heads and width */
  const rk_norm* norm; /* optional; its weight is [hidden] */
  rk_projected_operand q;
  rk_projected_operand k; /* the cache gives the head widths of these two */
  rk_projected_operand v; /* zeroed if the cache has no v */
  rk_rotation rotation;
  rk_cache cache;
  rk_serving serving;
  int32_t check_only; /* as in rk_project_args; the values of positions and slots are not read */
} rk_project_append_args;

/* Where one kernel cannot do it all, as on the CPU, the workspace holds q, k and v in between: one
 * element of x's dtype for each token and each row of the three weights. That is always enough. */
RK_API rk_status rk_project_append(const rk_project_append_args* args, rk_workspace* workspace,
                                   const rk_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ROPEKIT_PROJECT_H_ */
