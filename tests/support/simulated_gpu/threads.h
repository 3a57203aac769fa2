// Runs CUDA C on the host. Blocks run one after another, and each of a block's threads is a
// coroutine that yields at __syncthreads. Both run in a scrambled order, and shared memory starts
// as NaN, so a missing barrier or a read of something unwritten changes the result.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("block_memory"), used))
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)

static struct { unsigned x, y; } threadIdx, blockIdx;

namespace host {
const int MOST_THREADS = 256, STACK_BYTES = 1 << 15;
typedef void Kernel(...);
Kernel* kernel;
const long long* a;
jmp_buf scheduler, resume[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
int finished, started;
unsigned seed;

__attribute__((noinline)) void yield() {
  if (!_setjmp(resume[threadIdx.x])) _longjmp(scheduler, 1);
}

void thread() {
  for (yield();; finished++, yield())
    kernel(a[0], a[1], a[2], a[3]);
}

__attribute__((noinline)) void start(int number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number], 0, STACK_BYTES};
  makecontext(&context, thread, 0);
  threadIdx.x = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void run(int number) {
  threadIdx.x = number;
  if (!_setjmp(scheduler)) _longjmp(resume[number], 1);
}
}  // namespace host

#define __syncthreads host::yield
__shared__ char never_empty;
extern char __start_block_memory[], __stop_block_memory[];

// Returns 1 if only some of a block's threads reached a barrier.
extern "C" int launch(host::Kernel* function, int blocks, int models, int threads,
                      const long long* arguments) {
  using namespace host;
  kernel = function, a = arguments;
  while (started < threads) start(started++);
  for (int block = 0; block < blocks * models; block++) {
    blockIdx.x = (block / models * 1000003LL + 1) % blocks;
    blockIdx.y = block % models;
    memset(__start_block_memory, 0xff, __stop_block_memory - __start_block_memory);
    for (finished = 0; !finished;) {
      seed = seed * 1664525 + 1013904223;
      for (int i = 0; i < threads; i++) run((i ^ seed >> 24) % threads);
    }
    if (finished != threads) return 1;
  }
  return 0;
}
