/* Rotates one head of two tokens in place, through the C API. */
#include <math.h>
#include <ropekit/ropekit.h>
#include <stdio.h>

enum { kRows = 8, kTokens = 2 };

static DLTensor dense(void* data, DLDataTypeCode code, int32_t rank, int64_t* shape) {
  const DLTensor tensor = {
      .data = data, .device = {kDLCPU, 0}, .ndim = rank, .dtype = {code, 32, 1}, .shape = shape};
  return tensor;
}

int main(void) {
  float cosines[kRows];
  float sines[kRows];
  for (int row = 0; row < kRows; ++row) {
    cosines[row] = cosf((float)row);
    sines[row] = sinf((float)row);
  }
  float values[kTokens][2] = {{1, 0}, {1, 0}};
  int32_t positions[kTokens] = {1, 2};

  const DLTensor q = dense(values, kDLFloat, 3, (int64_t[]){kTokens, 1, 2});
  const DLTensor cos_table = dense(cosines, kDLFloat, 2, (int64_t[]){kRows, 1});
  const DLTensor sin_table = dense(sines, kDLFloat, 2, (int64_t[]){kRows, 1});
  const DLTensor ids = dense(positions, kDLInt, 1, (int64_t[]){kTokens});
  const rk_rope_args args = {
      .q = {.in = &q, .out = &q},
      .rotation = {.cos = &cos_table, .sin = &sin_table, .positions = {.ids = &ids}}};
  if (rk_rope(&args, NULL) != RK_OK) {
    fprintf(stderr, "%s\n", rk_last_error());
    return 1;
  }
  for (int token = 0; token < kTokens; ++token) {
    printf("%.4f %.4f\n", values[token][0], values[token][1]);
  }
  return 0;
}
