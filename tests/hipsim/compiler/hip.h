// What every HIP kernel of MIOpen includes, precompiled because it is slow to parse.
#include <__clang_hip_runtime_wrapper.h>

#include <hip/hip_runtime.h>

#include <hip/hip_fp16.h>
