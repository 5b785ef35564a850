#include <ropekit/ropekit.h>

const char* rk_version() { return RK_VERSION; }
