// The kernels that call.h declares. They are compiled together, so that the tiles which they share are compiled once.
#include "attention.h"
#include "head.h"
#include "matmul.h"

const char* marin_instructions() { return INSTRUCTIONS; }
