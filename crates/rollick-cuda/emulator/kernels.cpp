// Compiles the kernels in the file SOURCE for the host, and lists them through the function LIST.

#include "block.h"

// The inner namespace hides the C library's names, and the outer keeps two builds of this apart.
namespace {
namespace device {
#include "prelude.h"
#include SOURCE
}  // namespace device
}  // namespace

extern "C" const emulator::Kernel* LIST() { return device::newest_kernel; }
