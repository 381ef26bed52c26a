// MIOpen's own kernels get all that the real hipRTC predefines. install/build.py extracts it.
#include <hiprtc_runtime.h>
